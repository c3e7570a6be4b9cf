"""Every name that kiln takes from vLLM, with the signature that it expects. Import them from here.

The build holds each entry to the pinned vLLM's source, and names the features that a change touches. List the
methods that you override or call, and the attributes that you read, after their class. A parameter with a
default ends in `=`. A module is imported only when one of its names is asked for.
"""

import importlib
import re
from typing import Any

TAKEN = {
    "vllm": [
        "envs.VLLM_BATCH_INVARIANT",
        "envs.VLLM_MAX_STOP_TOKEN_IDS",
        "envs.environment_variables",
        "_custom_ops",
        "distributed",
    ],
    "vllm._custom_ops": ["dsv3_fused_a_gemm(output, mat_a, mat_b, enable_pdl=)"],
    "vllm.compilation.breakable_cudagraph": ["BreakableCUDAGraphCapture.is_active()"],
    "vllm.config": [
        "CUDAGraphMode.mixed_mode()",
        "KernelConfig",
        "VllmConfig",
        "get_current_vllm_config()",
        "set_current_vllm_config(vllm_config, check_compile=, prefix=)",
    ],
    "vllm.distributed.kv_transfer.kv_connector.v1.offloading.scheduler": [
        "OffloadingConnectorScheduler._req_status",
        "OffloadingConnectorScheduler._store_handlers",
    ],
    "vllm.distributed.kv_transfer.kv_connector.v1.offloading.store_triggers.base": [
        "StoreTriggerHandler.on_load_scheduled(req_status, num_cached_tokens)"
    ],
    "vllm.entrypoints.anthropic.protocol": ["translate_error_type(status_code)"],
    "vllm.entrypoints.anthropic.serving": [
        "AnthropicServingMessages.messages_full_converter(generator)",
        (
            "AnthropicServingMessages.render_chat_request(request, tok_params=, "
            "enforce_max_tokenize_tokens=, *, skip_mm_cache=)"
        ),
    ],
    "vllm.entrypoints.generate.base.protocol": [
        "DeltaFunctionCall",
        "DeltaMessage",
        "DeltaToolCall",
        "FunctionCall",
    ],
    "vllm.entrypoints.openai.chat_completion.batch_serving": [
        "OpenAIServingChatBatch.create_batch_chat_completion(request, raw_request=)"
    ],
    "vllm.entrypoints.openai.chat_completion.protocol": ["ChatCompletionRequest", "ChatCompletionToolsParam"],
    "vllm.entrypoints.openai.chat_completion.serving": [
        "OpenAIServingChat.create_chat_completion(request, raw_request=)",
        (
            "OpenAIServingChat.chat_completion_full_generator(request, result_generator, request_id, "
            "model_name, conversation, tokenizer, request_metadata, parser=, mm_token_counts=)"
        ),
    ],
    "vllm.entrypoints.openai.completion.serving": [
        "OpenAIServingCompletion.create_completion(request, raw_request=)"
    ],
    "vllm.entrypoints.openai.responses.protocol": ["ResponsesRequest"],
    "vllm.entrypoints.openai.responses.serving": [
        "OpenAIServingResponses.create_responses(request, raw_request=)",
        (
            "OpenAIServingResponses.responses_full_generator(request, sampling_params, result_generator, "
            "context, model_name, tokenizer, request_metadata, created_time=)"
        ),
        (
            "OpenAIServingResponses._generate_with_builtin_tools(request_id, engine_input, sampling_params,"
            " context, tok_params=, lora_request=, priority=, trace_headers=, session_id=, "
            "data_parallel_rank=, reasoning_parser_kwargs=, reasoning_ended=, max_tool_calls=)"
        ),
        (
            "OpenAIServingResponses._process_simple_streaming_events(request, sampling_params, "
            "result_generator, context, model_name, tokenizer, request_metadata, created_time, "
            "_increment_sequence_number_and_return)"
        ),
        "OpenAIServingResponses.input_processor",
    ],
    "vllm.entrypoints.serve.middleware.authenticate": [
        "AuthenticationMiddleware.__call__(scope, receive, send)",
        "AuthenticationMiddleware.verify_token(headers)",
        "AuthenticationMiddleware.app",
        "get_route_path",
    ],
    "vllm.exceptions": [
        "GenerationError",
        "GracefulHTTPError.__init__(message, http_status)",
        "VLLMError",
        "VLLMValidationError.__init__(message, *, parameter=, value=)",
    ],
    "vllm.forward_context": [
        "get_forward_context()",
        "in_piecewise_cudagraph()",
        (
            "set_forward_context(attn_metadata, vllm_config, num_tokens=, num_tokens_across_dp=, "
            "cudagraph_runtime_mode=, batch_descriptor=, ubatch_slices=, slot_mapping=, skip_compiled=, "
            "is_padding=)"
        ),
    ],
    "vllm.logger": ["init_logger(name)"],
    "vllm.model_executor.custom_op": ["PluggableLayer.register_oot(_decorated_layer_cls=, name=)"],
    "vllm.model_executor.kernels.linear.cute_dsl.ll_bf16": [
        "ll_bf16_gemm(hidden_states, router_weight, output_dtype=)"
    ],
    "vllm.model_executor.layers.attention.attention": ["get_attention_context(layer_name)"],
    "vllm.model_executor.layers.fused_moe": [
        (
            "FusedMoEFactory(num_experts, top_k, hidden_size, intermediate_size, intermediate_pad=, "
            "params_dtype=, renormalize=, use_grouped_topk=, num_expert_group=, topk_group=, quant_config=, "
            "tp_size=, dp_size=, pcp_size=, prefix=, custom_routing_function=, router=, scoring_func=, "
            "routed_scaling_factor=, swiglu_limit=, swiglu_alpha=, swiglu_beta=, activation_situ_beta=, "
            "activation_situ_linear_beta=, qat_activation_key=, e_score_correction_bias=, "
            "apply_router_weight_on_input=, activation=, enable_eplb=, num_redundant_experts=, has_bias=, "
            "is_sequence_parallel=, reduce_results=, ckpt_names=, is_fused_checkpoint_transposed=, "
            "n_shared_experts=, fuse_shared_experts=, shared_expert_prefix=, router_logits_dtype=, gate=, "
            "shared_experts=, shared_expert_gate=, routed_input_transform=, routed_output_transform=, "
            "routed_scale_mode=, zero_expert_type=, hash_indices_table=, bias_vl=, image_sentinel_lo=, "
            "runner_cls=, runner_args=, routed_experts_cls=, moe_config_cls=, routed_experts_args=, "
            "skip_padding=, intermediate_size_unpadded=)"
        ),
        "RoutedExperts._get_quant_method(prefix, quant_config, moe_config)",
        (
            "RoutedExperts.weight_loader(param, loaded_weight, weight_name, shard_id, expert_id, "
            "return_success=)"
        ),
        "RoutedExperts.quant_method",
        "RoutedExperts.layer_name",
        "RoutedExperts.num_expert_group",
        "RoutedExperts.scoring_func",
        "RoutedExperts.e_score_correction_bias",
        "RoutedExperts.shared_expert_online_loader",
    ],
    "vllm.model_executor.layers.fused_moe.activation": ["ApplyMoEActivationConfig", "MoEActivation"],
    "vllm.model_executor.layers.fused_moe.config": ["FusedMoEConfig.require_decomposed_backend"],
    "vllm.model_executor.layers.fused_moe.experts.marlin_moe": [
        (
            "MarlinExperts.apply(output, hidden_states, w1, w2, topk_weights, topk_ids, activation, "
            "global_num_experts, expert_map, a1q_scale, a2_scale, workspace13, workspace2, "
            "expert_tokens_meta, apply_router_weight_on_input)"
        ),
        (
            "MarlinExperts.workspace_shapes(M, N, K, topk, global_num_experts, local_num_experts, "
            "expert_tokens_meta, activation)"
        ),
        "MarlinExperts.activation_config",
        "MarlinExperts.post_gemm2_hook",
        "MarlinExperts.w1_scale",
        "MarlinExperts.w2_scale",
        "MarlinExperts.g1_alphas",
        "MarlinExperts.g2_alphas",
    ],
    "vllm.model_executor.layers.fused_moe.oracle.nvfp4": [
        "NvFp4MoeBackend.MARLIN",
        "select_nvfp4_moe_backend(config, weight_key, activation_key)",
    ],
    "vllm.model_executor.layers.fused_moe.router.base_router": ["get_moe_padding_mask(num_tokens)"],
    "vllm.model_executor.layers.fused_moe.router.fused_topk_bias_router": [
        (
            "vllm_topk_sigmoid(topk_weights, topk_indices, token_expert_indices, gating_output, "
            "renormalize=, e_score_correction_bias=, routed_scaling_factor=)"
        )
    ],
    "vllm.model_executor.layers.fused_moe.router.gate_linear": [
        "GateLinear.forward(x)",
        "GateLinear._return(output)",
        "GateLinear.out_dtype",
    ],
    "vllm.model_executor.layers.fused_moe.router.grouped_topk_router": [
        "GroupedTopKRouter._compute_routing(hidden_states, router_logits, indices_type, *, input_ids=)",
        "GroupedTopKRouter.num_expert_group",
        "GroupedTopKRouter.scoring_func",
        "GroupedTopKRouter.renormalize",
        "GroupedTopKRouter.routed_scaling_factor",
        "GroupedTopKRouter.e_score_correction_bias",
    ],
    "vllm.model_executor.layers.fused_moe.runner.moe_runner": ["MoERunner.router"],
    "vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method": ["UnquantizedFusedMoEMethod"],
    "vllm.model_executor.layers.layernorm": [
        "RMSNorm.__init__(hidden_size, eps=, var_hidden_size=, has_weight=, dtype=)",
        "RMSNorm.variance_epsilon",
    ],
    "vllm.model_executor.layers.linear": ["LinearBase", "UnquantizedLinearMethod.apply(layer, x, bias=)"],
    "vllm.model_executor.layers.quantization.modelopt": ["ModelOptNvFp4Config"],
    "vllm.model_executor.layers.quantization.online.moe_base": ["OnlineMoEMethodBase"],
    "vllm.model_executor.layers.quantization.online.nvfp4": [
        "Nvfp4OnlineMoEMethod.__init__(*, moe)",
        "Nvfp4OnlineMoEMethod._quantize_weights(layer, w13_weight=, w2_weight=)",
        "_quantize_nvfp4(weight, amax, chunk_rows=)",
    ],
    "vllm.model_executor.layers.quantization.utils.marlin_utils": [
        "should_use_atomic_add_reduce(m, n, k, device, dtype)"
    ],
    "vllm.model_executor.layers.quantization.utils.quant_utils": [
        "amax_for_moe_weight_quant(amax, moe_tp_size)",
        "kNvfp4Static",
        "weight_amax(weight, *, dim=, keepdim=)",
    ],
    "vllm.model_executor.model_loader": ["register_model_loader(load_format)"],
    "vllm.model_executor.model_loader.default_loader": [
        "DefaultModelLoader.load_weights(model, model_config)",
        "DefaultModelLoader.get_all_weights(model_config, model)",
        "DefaultModelLoader.track_weights_loading(model, loaded_weights, quantized=)",
        (
            "DefaultModelLoader._prepare_weights(model_name_or_path, subfolder, revision, fall_back_to_pt, "
            "allow_patterns_overrides)"
        ),
        "DefaultModelLoader.counter_before_loading_weights",
    ],
    "vllm.model_executor.models.deepseek_v2": [
        "DeepseekV2MoE.forward(hidden_states, already_sequence_parallel=)",
        "DeepseekV2MoE.gate",
        "DeepseekV2MoE.experts",
        "DeepseekV2MoE.shared_experts",
    ],
    "vllm.model_executor.models.glm4_moe_mtp": ["Glm4MoeMTP"],
    "vllm.model_executor.models.registry": ["ModelRegistry"],
    "vllm.model_executor.models.utils": ["extract_layer_index(layer_name, num_attn_module=)"],
    "vllm.model_executor.utils": ["replace_parameter(layer, param_name, new_tensor)"],
    "vllm.models.deepseek_v32.attention": [
        "DeepseekV32Attention.forward(positions, hidden_states)",
        (
            "DeepseekV32Attention._sparse_indexer_and_attn(positions, q_c, q_nope, q_pe, index_q_fp8, "
            "index_k, index_weights_out, kv_c, k_pe, ql_nope, mqa_q, output, layer_name)"
        ),
        "DeepseekV32Attention._should_prepare_mqa_query(attn_metadata, cudagraph_runtime_mode)",
        "DeepseekV32Attention._dense_mha_metadata_layer_name",
        "DeepseekV32Attention._fp8_query",
        "DeepseekV32Attention._index_rope_interleave",
        "DeepseekV32Attention._vllm_config",
        "DeepseekV32Attention.hisparse_cache",
        "DeepseekV32Attention.indexer_rope_emb",
        "DeepseekV32Attention.num_query_heads",
        "DeepseekV32Attention.skip_topk",
        "DeepseekV32Attention.use_shardq",
        "DeepseekV32Indexer.indexer_op",
        "DeepseekV32Indexer.k_cache",
        "DeepseekV32Indexer.softmax_scale",
    ],
    "vllm.models.deepseek_v32.nvidia.model": [
        "DeepseekV32DecoderLayer.forward(positions, hidden_states, residual, attn_in=)",
        "DeepseekV32DecoderLayer.layer_idx",
        "DeepseekV32ForCausalLM.__init__(*, vllm_config, prefix=)",
    ],
    "vllm.models.deepseek_v32.nvidia.mtp": ["DeepseekV32MTP.__init__(*, vllm_config, prefix=)"],
    "vllm.parser.abstract_parser": [
        "DelegatingParser._apply_structural_tag(request)",
        "DelegatingParser.tool_strict_level",
        "DelegatingParser.parse(model_output, request, enable_auto_tools=, model_output_token_ids=)",
        "DelegatingParser.parse_delta(delta_text, delta_token_ids, request, prompt_token_ids=, *, finished)",
    ],
    "vllm.parser.engine.parser_engine": ["ReasoningEnd"],
    "vllm.parser.glm47_moe": ["GLM_TURN_BOUNDARIES"],
    "vllm.parser.metrics": ["record_tool_parser_invocation(*, is_tool_called, is_streaming, request)"],
    "vllm.platforms": ["current_platform"],
    "vllm.plugins": ["load_general_plugins()"],
    "vllm.reasoning": ["ReasoningParserManager.register_lazy_module(name, module_path, class_name)"],
    "vllm.reasoning.glm47_moe_reasoning_parser": ["Glm47MoeParserReasoningAdapter"],
    "vllm.renderers.chat_utils": ["make_tool_call_id(id_type=, func_name=, idx=)"],
    "vllm.renderers.hf": [
        "HfRenderer._prepare_tokenizer(tokenizer)",
        "HfRenderer.validate_token_ids(token_ids, *, parameter=)",
        "HfRenderer._tokenize_prompt(prompt, params)",
        (
            "HfRenderer.render_chat_async(conversations, chat_params, tok_params=, *, prompt_extras=, "
            "skip_mm_cache=)"
        ),
        "HfRenderer.render_messages(messages, params)",
        "HfRenderer.render_messages_async(messages, params)",
        (
            "HfRenderer.resolve_chat_params(chat_params, *, template_config=, template_kwargs=, "
            "mm_processor_kwargs=)"
        ),
        "HfRenderer.resolve_chat_template(tools=)",
        "HfRenderer.process_for_engine(prompt, arrival_time, *, skip_mm_cache=, tok_params=)",
        "HfRenderer.process_for_engine_async(prompt, arrival_time, *, skip_mm_cache=, tok_params=)",
    ],
    "vllm.renderers.online_derenderer": [
        "OnlineDerenderer.derender_chat(generate_response, chat_request=, prompt_token_ids=)",
        (
            "OnlineDerenderer.derender_text_choices(outputs, chat_request, history_tool_call_cnt, "
            "prompt_token_ids)"
        ),
    ],
    "vllm.renderers.params": [
        "TokenizeParams.add_special_tokens",
        "TokenizeParams.return_token_offsets",
        "TokenizeParams._truncation_slice(tokenizer, length)",
    ],
    "vllm.renderers.registry": ["RENDERER_REGISTRY"],
    "vllm.sampling_params": [
        "RequestOutputKind.DELTA",
        "SamplingParams.all_stop_token_ids",
        "StructuredOutputsParams._backend",
    ],
    "vllm.tokenizers": ["TokenizerLike", "cached_tokenizer_from_config(model_config, **kwargs)"],
    "vllm.tool_parsers.utils": ["Tool", "iter_response_function_tool_info(tool)"],
    "vllm.transformers_utils.config": [
        "HFConfigParser.parse(model, trust_remote_code, revision=, code_revision=, **kwargs)",
        "register_config_parser(config_format)",
    ],
    "vllm.utils.deep_gemm": [
        "fp8_fp4_mqa_logits(q, kv, weights, cu_seqlen_ks, cu_seqlen_ke, max_seqlen_k, logits_dtype=)",
        (
            "fp8_fp4_paged_mqa_logits(q, kv_cache, weights, context_lens, block_tables, schedule_metadata, "
            "max_model_len, logits_dtype=, indices=)"
        ),
        "get_paged_mqa_logits_metadata(context_lens, block_size, num_sms, indices=)",
    ],
    "vllm.v1.attention.backends.mla.flashattn_mla_sparse": [
        "FlashAttnMLASparseBackend.get_impl_cls()",
        (
            "FlashAttnMLASparseImpl._forward_mqa_kernel(q, kv_cache, topk_indices, valid_counts, *, layer, "
            "block_size, is_decode)"
        ),
    ],
    "vllm.v1.attention.backends.mla.sparse_utils": ["flat_kv_row_view(kv_cache, block_size)"],
    "vllm.v1.attention.backends.registry": [
        "AttentionBackendEnum.FLASH_ATTN_MLA_SPARSE",
        "register_backend(backend, class_path=, is_mamba=)",
    ],
    "vllm.v1.core.kv_cache_utils": [
        "get_request_block_hasher(hash_block_size, caching_hash_fn, num_hash_lookahead_tokens=)"
    ],
    "vllm.v1.core.sched.scheduler": [
        "Scheduler.schedule(throttle_prefills=)",
        "Scheduler.max_num_scheduled_tokens",
        "Scheduler.max_num_active_reqs",
        "Scheduler.kv_holding_waiting",
        "Scheduler.prefill_kv_stopped",
        "Scheduler._next_waiting_queue(take_async_kv)",
        "Scheduler._build_kv_connector_meta(connector, scheduler_output)",
    ],
    "vllm.v1.engine.async_llm": [
        (
            "AsyncLLM.__init__(vllm_config, executor_class, log_stats, usage_context=, mm_registry=, "
            "log_requests=, start_engine_loop=, stat_loggers=, aggregate_engine_logging=, client_addresses=, "
            "client_count=, client_index=, profiler=)"
        ),
        (
            "AsyncLLM.add_request(request_id, prompt, params, arrival_time=, lora_request=, "
            "tokenization_kwargs=, trace_headers=, priority=, data_parallel_rank=, session_id=, "
            "prompt_text=, reasoning_ended=, reasoning_parser_kwargs=, kv_hints=)"
        ),
        "AsyncLLM.check_admission(n=, request_id=)",
        "AsyncLLM.check_health()",
        (
            "AsyncLLM.generate(prompt, sampling_params, request_id, *, prompt_text=, lora_request=, "
            "tokenization_kwargs=, trace_headers=, priority=, data_parallel_rank=, session_id=, kv_hints=, "
            "reasoning_ended=, reasoning_parser_kwargs=)"
        ),
        "AsyncLLM.is_paused()",
        "AsyncLLM.scale_elastic_ep(new_data_parallel_size, drain_timeout=)",
        "AsyncLLM.shutdown(timeout=)",
        "AsyncLLM._run_output_handler()",
        "AsyncLLM.errored",
        "AsyncLLM.output_handler",
    ],
    "vllm.v1.engine.exceptions": ["EngineDeadError"],
    "vllm.v1.engine.input_processor": [
        (
            "InputProcessor.process_inputs(request_id, prompt, params, supported_tasks, arrival_time=, "
            "lora_request=, tokenization_kwargs=, trace_headers=, priority=, data_parallel_rank=, "
            "resumable=, session_id=, kv_hints=)"
        ),
        "InputProcessor._validate_model_inputs(encoder_input, decoder_input)",
        "InputProcessor._validate_params(params, supported_tasks)",
        "InputProcessor.generation_config_fields",
    ],
    "vllm.v1.engine.output_processor": [
        "OutputProcessor.add_request(request, prompt, parent_req=, request_index=, queue=)",
        (
            "OutputProcessor.process_outputs(engine_core_outputs, engine_core_timestamp=, iteration_stats=,"
            " weight_version=, packed_logprobs=, first_output_idx=)"
        ),
        "OutputProcessor.propagate_error(e)",
        "OutputProcessor._finish_request(req_state)",
        "OutputProcessor.request_states",
        "OutputProcessorOutput.request_outputs",
        "OutputProcessorOutput.reqs_to_abort",
    ],
    "vllm.v1.kv_offload.base": ["LookupResult.HIT", "LookupResult.MISS", "Medium.STORAGE"],
    "vllm.v1.kv_offload.cpu": ["shared_offload_region.SHM_PATH"],
    "vllm.v1.kv_offload.cpu.engines.factory": ["CopyEngineFactory._registry"],
    "vllm.v1.kv_offload.cpu.engines.torch": [
        "TorchCopyEngine.__init__(config, *, device_to_cpu)",
        "TorchCopyEngine.new_stream()",
        "TorchCopyEngine.close()",
        "TorchCopyStream.__init__(engine)",
        "TorchCopyStream.abort()",
        "TorchCopyStream.done()",
        "TorchCopyStream.make_compute_wait()",
        "TorchCopyStream.submit(batch, num_ops)",
        "TorchCopyStream.synchronize()",
        "TorchCopyStream.wait_for(previous)",
        "TorchCopyStream.wait_for_compute()",
        "TorchCopyStream._engine",
    ],
    "vllm.v1.kv_offload.cpu.manager": ["CPUOffloadingManager._num_chunks"],
    "vllm.v1.kv_offload.cpu.shared_offload_region": [
        (
            "SharedOffloadRegion.__init__(engine_id, num_chunks, rank, kv_bytes_per_chunk, cpu_page_size, "
            "barrier=, *, creator_memory_check=, populate_shard=, num_segments=, private=, populate=, "
            "mmap_path=, registrar=)"
        ),
        "SharedOffloadRegion.cleanup()",
        "SharedOffloadRegion._map_segments()",
        "SharedOffloadRegion._segments",
        "SharedOffloadRegion.mmap_obj",
    ],
    "vllm.v1.kv_offload.tiering.base": [
        "JobResult.successful_keys",
        (
            "SecondaryTierManager.__init__(offloading_spec, parent_ctx, tier_type, backpressure_detector=, "
            "access_mode=)"
        ),
        "SecondaryTierManager.drain_jobs()",
        "SecondaryTierManager.get_finished_jobs()",
        "SecondaryTierManager.lookup(key, req_context)",
        "SecondaryTierManager.on_request_finished(req_context)",
        "SecondaryTierManager.on_schedule_end(context)",
        "SecondaryTierManager.shutdown()",
        "SecondaryTierManager.submit_load(job_metadata)",
        "SecondaryTierManager.submit_store(job_metadata)",
        "SecondaryTierManager.block_size_bytes",
        "SecondaryTierManager._primary_kv_view",
    ],
    "vllm.v1.kv_offload.tiering.spec": [
        "TieringOffloadingSpec.__init__(config)",
        "TieringOffloadingSpec.create_worker(kv_caches)",
        "TieringOffloadingSpec.get_manager()",
        "TieringOffloadingSpec.extra_config_keys",
        "TieringOffloadingSpec.num_chunks",
    ],
    "vllm.v1.metrics.loggers": [
        "StatLoggerBase.__init__(vllm_config, engine_index=)",
        "StatLoggerBase.log()",
        "StatLoggerBase.log_engine_initialized()",
    ],
    "vllm.v1.serial_utils": ["MsgpackDecoder.decode(bufs)", "MsgpackEncoder.encode(obj)"],
    "vllm.v1.token_buffer": ["token_slice(tokens, start, stop)"],
    "vllm.v1.worker.gpu.spec_decode.mtp.speculator": [
        "MTPSpeculator.load_draft_model(target_model, target_attn_layer_names)",
        (
            "MTPSpeculator._prefill(num_reqs, num_tokens, attn_metadata, slot_mappings, "
            "num_tokens_across_dp, cudagraph_runtime_mode=, mm_inputs=, skip_sample=)"
        ),
        "MTPSpeculator.last_token_indices",
    ],
    "vllm.v1.worker.gpu_worker": ["Worker.init_device()"],
    "vllm.v1.worker.workspace": [
        "current_workspace_manager()",
        "init_workspace_manager(device, num_ubatches=, num_lanes=, alloc_context=)",
        "reset_workspace_manager()",
    ],
    "vllm.vllm_flash_attn": ["flash_attn_interface"],
}

_MODULES = {re.split(r"\W", entry)[0]: module for module, entries in TAKEN.items() for entry in entries}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"{name} is not listed in {__name__}.TAKEN")
    module = importlib.import_module(_MODULES[name])
    return (
        getattr(module, name)
        if hasattr(module, name)
        else importlib.import_module(f"{_MODULES[name]}.{name}")
    )
