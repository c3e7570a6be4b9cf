// torch.ops.kiln_fused.index_top: where each row's 2,048 largest logits are. A cluster takes a row, or in a prompt
// one block.
//
// Counting every logit into a histogram would cost more than reading it. So a sample gives a bar that about twice as
// many as are wanted should pass, the blocks mark those that do, and the first block selects exactly among them. Logits
// that tie with the bar are marked apart, and only as many as are lacking are taken. If too few or too many pass, the
// first block tries another bar, and after that selects among all. The result, and its order, is the same on every run.
#include <cooperative_groups.h>

#include "call.h"

namespace kiln::fused {
namespace {

constexpr int kBins = 2048, kSample = 4096;
constexpr int kCandidates = 4 * kSelected, kAim = 2 * kSelected;
constexpr int kRun = 1024;  // logits that a warp reads at once
constexpr int kLongest = 1 << 20;

// The keys above `key` are chosen, and the first `equals` of the `ties` that are equal to it.
struct Cut {
  uint32_t key, equals, ties;
};

// Followed by the marks: bit 4 j + i of word 32 r + l is for logit 1024 r + 128 j + 4 l + i.
template <int Threads>
struct alignas(16) Shared {
  struct alignas(4 * kBins / Threads) Bins {
    uint32_t each[kBins / Threads];
  };

  uint32_t keys[kCandidates];  // until the candidates are listed, the marks of the first runs' ties
  int32_t places[kCandidates];
  Bins bins[Threads];  // zero between uses
  uint32_t warp_totals[32];
  Cut cut;
};

struct Sum {
  uint32_t before, total;
};

// Over the block's threads. They must synchronise before the next.
template <int Threads>
__device__ __forceinline__ Sum running_sum(Shared<Threads>& shared, uint32_t own) {
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const uint32_t in_warp = warp_running_sum(own);
  if (lane == 31) shared.warp_totals[warp] = in_warp;
  __syncthreads();
  const uint32_t total = lane < Threads / 32 ? shared.warp_totals[lane] : 0;
  return {__reduce_add_sync(kAllLanes, lane < warp ? total : 0) + in_warp - own, __reduce_add_sync(kAllLanes, total)};
}

// Settles the next digit of a cut. The digits have 11, 11 and 10 bits, and keys tie if those so far are the same.
template <int Digit, int Threads, class ForEachKey>
__device__ __forceinline__ Cut narrow(Shared<Threads>& shared, Cut cut, ForEachKey for_each_key) {
  constexpr int kShift = Digit == 0 ? 21 : Digit == 1 ? 10 : 0;
  constexpr uint32_t kKnown = Digit == 0 ? 0 : Digit == 1 ? ~0u << 21 : ~0u << 10;
  for_each_key([&](uint32_t key) {
    if ((key & kKnown) == cut.key) atomicAdd(reinterpret_cast<uint32_t*>(shared.bins) + ((key & ~kKnown) >> kShift), 1);
  });
  __syncthreads();
  constexpr int kOwn = kBins / Threads;
  const uint32_t set = Threads - 1 - threadIdx.x;
  const auto counts = shared.bins[set];
  shared.bins[set] = {};
  uint32_t own = 0;
  for (const uint32_t count : counts.each) own += count;
  uint32_t above = running_sum(shared, own).before;
#pragma unroll
  for (int i = kOwn - 1; i >= 0; above += counts.each[i--]) {
    if (above < cut.equals && cut.equals <= above + counts.each[i]) {
      shared.cut = {cut.key | (kOwn * set + i) << kShift, cut.equals - above, counts.each[i]};
    }
  }
  __syncthreads();
  return shared.cut;
}

// The cut that leaves the `wanted` largest keys, rounded down to two digits.
template <int Threads, class ForEachKey>
__device__ __forceinline__ Cut rough_cut(Shared<Threads>& shared, uint32_t wanted, ForEachKey for_each_key) {
  return narrow<1>(shared, narrow<0>(shared, {0, wanted, 0}, for_each_key), for_each_key);
}

template <int Threads, class KeyAt, class PlaceAt>
__device__ __forceinline__ void select(Shared<Threads>& shared, int count, KeyAt key_at, PlaceAt place_at,
                                       int32_t* chosen) {
  const auto for_each_key = [&](auto count_key) {
#pragma unroll 4
    for (int i = threadIdx.x; i < count; i += Threads) count_key(key_at(i));
  };
  const Cut cut = narrow<2>(shared, rough_cut(shared, kSelected, for_each_key), for_each_key);
  // An odd share keeps the threads in different banks. Fewer than 2^11 keys are above the cut, so one sum serves both.
  const int share = (count + Threads - 1) / Threads | 1, first = threadIdx.x * share, end = min(first + share, count);
  uint32_t own = 0;
  for (int i = first; i < end; ++i) own += (key_at(i) > cut.key) + (key_at(i) == cut.key) * kSelected;
  const uint32_t before = running_sum(shared, own).before;
  uint32_t equals = before / kSelected, next = before % kSelected + min(equals, cut.equals);
  for (int i = first; i < end; ++i) {
    const uint32_t key = key_at(i);
    if (key > cut.key || (key == cut.key && equals++ < cut.equals)) chosen[next++] = place_at(i);
  }
}

template <int Threads>
__device__ __forceinline__ uint32_t* marks_of(Shared<Threads>& shared) {
  return reinterpret_cast<uint32_t*>(&shared + 1);
}

template <class Test>
__device__ __forceinline__ uint32_t passing(const float4 (&batch)[8], Test test) {
  uint32_t passed = 0;
#pragma unroll
  for (int j = 0; j < 8; ++j) {
    const float values[] = {batch[j].x, batch[j].y, batch[j].z, batch[j].w};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (test(values[i])) passed |= 1u << (4 * j + i);
    }
  }
  return passed;
}

// This block's part of the marks, into the first block's memory, for a bar that about `aim` logits pass.
// Returns whether so many tie with the bar that they have marks of their own.
template <int Threads>
__device__ __forceinline__ bool mark(Shared<Threads>& shared, Shared<Threads>& first, const float* row, int length,
                                     int aim, int blocks) {
  const auto quads = reinterpret_cast<const float4*>(row);
  const int lane = threadIdx.x % 32;
  // At even steps, the sample would see only a part of a text that repeats. A square has no period.
  float4 samples[kSample / 4 / Threads];
#pragma unroll
  for (uint32_t j = 0, i = threadIdx.x; j < kSample / 4 / Threads; ++j, i += Threads) {
    samples[j] = __ldcg(quads + i * (length / 4) / (kSample / 4) + __umulhi(i * i * 0x9E3779B9u, length / kSample));
  }
  float4 batch[8];
  const auto load = [&](int run) {
#pragma unroll
    for (int j = 0; j < 8; ++j) batch[j] = __ldcg(quads + min(run * (kRun / 4) + 32 * j + lane, (length - 1) / 4));
  };
  int run = warp_index() * blocks + blockIdx.x;
  if (run * kRun < length) load(run);
  const auto for_each_key = [&](auto count_key) {
#pragma unroll
    for (const float4 sample : samples) {
      for (const float value : {sample.x, sample.y, sample.z, sample.w}) count_key(ordered(value));
    }
  };
  const uint32_t wanted = aim * kSample / length;
  const Cut rough = rough_cut(shared, wanted, for_each_key);
  const bool tied = rough.ties > wanted / 4;
  const float bar = from_ordered(tied ? narrow<2>(shared, rough, for_each_key).key : rough.key - 1);
  while (run * kRun < length) {
    const int left = max(length - run * kRun - 4 * lane, 0), count = left / 128 * 4 + min(left % 128, 4);
    const uint32_t present = count < 32 ? (1u << count) - 1 : ~0u;
    marks_of(first)[32 * run + lane] = present & passing(batch, [&](float value) { return value > bar; });
    if (tied && 32 * run < kCandidates) {
      first.keys[32 * run + lane] = present & passing(batch, [&](float value) { return value == bar; });
    }
    run += blocks * (Threads / 32);
    if (run * kRun < length) load(run);
  }
  return tied;
}

// Adds the marked places to a list of `listed`, until it has `limit`. Returns how long it would be with all of them.
template <int Threads>
__device__ __forceinline__ int list_marked(Shared<Threads>& shared, const uint32_t* marks, int words, int listed,
                                           int limit) {
  const int share = (words + Threads - 1) / Threads, first = threadIdx.x * share, end = min(first + share, words);
  uint32_t own = 0;
  for (int word = first; word < end; ++word) own += __popc(marks[word]);
  const Sum sum = running_sum(shared, own);
  for (int word = first, next = listed + sum.before; word < end; ++word) {
    const uint32_t corner = word / 32u * kRun + word % 32u * 4;
    for (uint32_t bits = marks[word]; bits && next < limit;) {
      const uint32_t bit = 31 - __clz(bits);
      bits ^= 1u << bit;
      shared.places[next++] = corner + bit / 4 * 128 + bit % 4;
    }
  }
  __syncthreads();
  return listed + sum.total;
}

// Returns the number of candidates. They are all listed if it `suits`.
template <int Threads>
__device__ __forceinline__ int list_candidates(Shared<Threads>& shared, int length, bool tied) {
  const int words = (length + kRun - 1) / kRun * 32;
  const int above = list_marked(shared, marks_of(shared), words, 0, kCandidates);
  if (!tied || above >= kSelected) return above;
  return min(list_marked(shared, shared.keys, min(words, kCandidates), above, kSelected), kSelected);
}

__device__ __forceinline__ bool suits(int count) { return kSelected <= count && count <= kCandidates; }

// A function keeps its carve-out, so each has a copy.
template <int Threads, int Carveout>
__global__ void __launch_bounds__(Threads, 1024 / Threads)
    select_top(Rows<float> logits, const int32_t* lengths, int longest, Rows<int32_t> selection) {
  extern __shared__ __align__(16) uint8_t memory[];
  auto& shared = *reinterpret_cast<Shared<Threads>*>(memory);
  const auto cluster = cooperative_groups::this_cluster();
  const float* row = logits[blockIdx.y];
  int32_t* chosen = selection[blockIdx.y];
  shared.bins[threadIdx.x] = {};
  cluster.sync();
  wait_for_previous_grid();
  const int length = min(lengths[blockIdx.y], longest);

  const bool marked = length > kCandidates;
  bool tied = false;
  if (marked) {
    tied = mark(shared, *cluster.map_shared_rank(&shared, 0), row, length, kAim, gridDim.x);
    cluster.sync();
  }
  if (blockIdx.x > 0) return;
  if (length <= kSelected) {
    for (int i = threadIdx.x; i < kSelected; i += Threads) chosen[i] = i < length ? i : -1;
    return;
  }
  int count = marked ? list_candidates(shared, length, tied) : length;
  if (!suits(count)) {  // neighbours that score alike make the sample less sure
    tied = mark(shared, shared, row, length, count < kSelected ? 2 * kAim : kAim / 2, 1);
    __syncthreads();
    count = list_candidates(shared, length, tied);
  }
  if (!suits(count)) {
    return select(shared, length, [&](int i) { return ordered(row[i]); }, [](int i) { return i; }, chosen);
  }
  const auto place_at = [&](int i) { return marked ? shared.places[i] : i; };
  float values[kCandidates / Threads];
#pragma unroll
  for (int j = 0, i = threadIdx.x; j < kCandidates / Threads; ++j, i += Threads) {
    values[j] = i < count ? __ldcg(row + place_at(i)) : 0.0f;
  }
#pragma unroll
  for (int j = 0; j < kCandidates / Threads; ++j) shared.keys[j * Threads + threadIdx.x] = ordered(values[j]);
  select(shared, count, [&](int i) { return shared.keys[i]; }, place_at, chosen);
}

template <int Threads, int Carveout>
void launch(const Call& call, unsigned blocks, Rows<float> logits, const int32_t* lengths, int width,
            Rows<int32_t> selection) {
  const int shared_bytes = sizeof(Shared<Threads>) + (width + kRun - 1) / kRun * (kRun / 8);
  call.launch(select_top<Threads, Carveout>, {dim3(blocks, call.tokens), Threads, shared_bytes, blocks, Carveout},
              logits, lengths, width, selection);
}

void index_top(Tensor selection, Tensor logits, Tensor lengths) {
  const Call call(logits, "logits", kMaxPromptTokens);
  const Rows<float> rows = call.rows<float>(logits, "logits", {call.tokens, kAny});
  const int64_t width = logits.size(1);
  STD_TORCH_CHECK(width % 4 == 0 && width <= kLongest, "a row must have a multiple of 4 logits up to ", kLongest,
                  ", not ", width);
  const unsigned blocks = call.tokens <= 16 ? 4 : call.tokens <= kMaxTokens ? 2 : 1;  // so that all clusters run at once
  // A prompt's rows come from memory, and loads in flight take room in L1. For short rows the waits between the phases
  // are the cost, so two blocks share a multiprocessor.
  const auto suited = blocks > 1 ? launch<1024, 100> : width > 65536 ? launch<1024, 50> : launch<512, 85>;
  suited(call, blocks, rows, call.whole<int32_t>(lengths, "lengths", {call.tokens}, 4), width,
         call.rows<int32_t>(selection, "selection", {call.tokens, kSelected}, 4));
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(kiln_fused, library) {
  library.def("index_top(Tensor! selection, Tensor logits, Tensor lengths) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(kiln_fused, CompositeExplicitAutograd, library) {
  library.impl("index_top", TORCH_BOX(&index_top));
}

}  // namespace kiln::fused
