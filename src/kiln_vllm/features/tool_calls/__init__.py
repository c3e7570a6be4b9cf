"""Read GLM's output as reasoning, an answer and tool calls.

    THINKING</think>ANSWER<tool_call>NAME<arg_key>KEY</arg_key><arg_value>VALUE</arg_value></tool_call>

Nothing is escaped, so only what follows a tag tells markup from text. The reader is one recursive descent
that waits wherever it has to look ahead. No decision can see a chunk's edge, so whole and streamed output
agree. `scanner` is the way in. Only `parser`, `reasoner` and `serving` import vLLM.
"""
