// torch.ops.kiln_fused.index_top: where each row's 2,048 largest logits are. A cluster takes a row.
//
// Counting every logit into a histogram would cost more than reading it. So a sample gives a bar that about twice as
// many as are wanted should pass, the blocks mark those that do, and the first block selects exactly among them. Logits
// that tie with the bar are marked apart, and only as many as are lacking are taken. If too few or too many pass, the
// first block tries another bar, and after that selects among all. The result, and its order, is the same on every run.
#include <cooperative_groups.h>

#include "call.h"

namespace kiln::fused {
namespace {

constexpr int kThreads = 1024, kSample = 4 * kThreads;
constexpr int kCandidates = 4 * kSelected, kAim = 2 * kSelected;
constexpr int kRun = 1024;  // logits that a warp reads at once
constexpr int kLongest = 1 << 20;

// The keys above `key` are chosen, and the first `equals` of the `ties` that are equal to it.
struct Cut {
  uint32_t key, equals, ties;
};

// Followed by the marks: bit 4 j + i of word 32 r + l is for logit 1024 r + 128 j + 4 l + i.
struct alignas(16) Shared {
  uint32_t keys[kCandidates];  // until the candidates are listed, the marks of the first runs' ties
  int32_t places[kCandidates];
  uint2 bins[kThreads];  // zero between uses
  uint32_t warp_totals[32];
  Cut cut;
};

struct Sum {
  uint32_t before, total;
};

// Over the block's threads. They must synchronise before the next.
__device__ __forceinline__ Sum running_sum(Shared& shared, uint32_t own) {
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const uint32_t in_warp = warp_running_sum(own);
  if (lane == 31) shared.warp_totals[warp] = in_warp;
  __syncthreads();
  const uint32_t total = shared.warp_totals[lane];
  return {__reduce_add_sync(kAllLanes, lane < warp ? total : 0) + in_warp - own, __reduce_add_sync(kAllLanes, total)};
}

// Settles the next digit of a cut. The digits have 11, 11 and 10 bits, and keys tie if those so far are the same.
template <int Digit, class ForEachKey>
__device__ __forceinline__ Cut narrow(Shared& shared, Cut cut, ForEachKey for_each_key) {
  constexpr int kShift = Digit == 0 ? 21 : Digit == 1 ? 10 : 0;
  constexpr uint32_t kKnown = Digit == 0 ? 0 : Digit == 1 ? ~0u << 21 : ~0u << 10;
  for_each_key([&](uint32_t key) {
    if ((key & kKnown) == cut.key) atomicAdd(&shared.bins[0].x + ((key & ~kKnown) >> kShift), 1);
  });
  __syncthreads();
  const uint32_t pair = kThreads - 1 - threadIdx.x;
  const uint2 counts = shared.bins[pair];
  shared.bins[pair] = {};
  const uint32_t above = running_sum(shared, counts.x + counts.y).before;
  if (above < cut.equals && cut.equals <= above + counts.x + counts.y) {
    const bool upper = cut.equals <= above + counts.y;
    shared.cut = {cut.key | (2 * pair + upper) << kShift, cut.equals - above - (upper ? 0 : counts.y),
                  upper ? counts.y : counts.x};
  }
  __syncthreads();
  return shared.cut;
}

// The cut that leaves the `wanted` largest keys, rounded down to two digits.
template <class ForEachKey>
__device__ __forceinline__ Cut rough_cut(Shared& shared, uint32_t wanted, ForEachKey for_each_key) {
  return narrow<1>(shared, narrow<0>(shared, {0, wanted, 0}, for_each_key), for_each_key);
}

template <class KeyAt, class PlaceAt>
__device__ __forceinline__ void select(Shared& shared, int count, KeyAt key_at, PlaceAt place_at, int32_t* chosen) {
  const auto for_each_key = [&](auto count_key) {
#pragma unroll 4
    for (int i = threadIdx.x; i < count; i += kThreads) count_key(key_at(i));
  };
  const Cut cut = narrow<2>(shared, rough_cut(shared, kSelected, for_each_key), for_each_key);
  // An odd share keeps the threads in different banks. Fewer than 2^11 keys are above the cut, so one sum serves both.
  const int share = (count + kThreads - 1) / kThreads | 1, first = threadIdx.x * share, end = min(first + share, count);
  uint32_t own = 0;
  for (int i = first; i < end; ++i) own += (key_at(i) > cut.key) + (key_at(i) == cut.key) * kSelected;
  const uint32_t before = running_sum(shared, own).before;
  uint32_t equals = before / kSelected, next = before % kSelected + min(equals, cut.equals);
  for (int i = first; i < end; ++i) {
    const uint32_t key = key_at(i);
    if (key > cut.key || (key == cut.key && equals++ < cut.equals)) chosen[next++] = place_at(i);
  }
}

__device__ __forceinline__ uint32_t* marks_of(Shared& shared) { return reinterpret_cast<uint32_t*>(&shared + 1); }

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
__device__ __forceinline__ bool mark(Shared& shared, Shared& first, const float* row, int length, int aim, int blocks) {
  const auto quads = reinterpret_cast<const float4*>(row);
  const int lane = threadIdx.x % 32;
  // At even steps, the sample would see only a part of a text that repeats. A square has no period.
  const uint32_t offset = __umulhi(threadIdx.x * threadIdx.x * 0x9E3779B9u, length / kSample);
  const float4 sample = __ldcg(quads + threadIdx.x * (length / 4) / kThreads + offset);
  float4 batch[8];
  const auto load = [&](int run) {
#pragma unroll
    for (int j = 0; j < 8; ++j) batch[j] = __ldcg(quads + min(run * (kRun / 4) + 32 * j + lane, (length - 1) / 4));
  };
  int run = warp_index() * blocks + blockIdx.x;
  if (run * kRun < length) load(run);
  const auto for_each_key = [&](auto count_key) {
    for (const float value : {sample.x, sample.y, sample.z, sample.w}) count_key(ordered(value));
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
    run += blocks * (kThreads / 32);
    if (run * kRun < length) load(run);
  }
  return tied;
}

// Adds the marked places to a list of `listed`, until it has `limit`. Returns how long it would be with all of them.
__device__ __forceinline__ int list_marked(Shared& shared, const uint32_t* marks, int words, int listed, int limit) {
  const int share = (words + kThreads - 1) / kThreads, first = threadIdx.x * share, end = min(first + share, words);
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
__device__ __forceinline__ int list_candidates(Shared& shared, int length, bool tied) {
  const int words = (length + kRun - 1) / kRun * 32;
  const int above = list_marked(shared, marks_of(shared), words, 0, kCandidates);
  if (!tied || above >= kSelected) return above;
  return min(list_marked(shared, shared.keys, min(words, kCandidates), above, kSelected), kSelected);
}

__device__ __forceinline__ bool suits(int count) { return kSelected <= count && count <= kCandidates; }

__global__ void __launch_bounds__(kThreads, 1)
    select_top(Rows<float> logits, const int32_t* lengths, int longest, Rows<int32_t> selection) {
  extern __shared__ __align__(16) uint8_t memory[];
  auto& shared = *reinterpret_cast<Shared*>(memory);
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
    for (int i = threadIdx.x; i < kSelected; i += kThreads) chosen[i] = i < length ? i : -1;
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
  float values[kCandidates / kThreads];
#pragma unroll
  for (int j = 0, i = threadIdx.x; j < kCandidates / kThreads; ++j, i += kThreads) {
    values[j] = i < count ? __ldcg(row + place_at(i)) : 0.0f;
  }
#pragma unroll
  for (int j = 0; j < kCandidates / kThreads; ++j) shared.keys[j * kThreads + threadIdx.x] = ordered(values[j]);
  select(shared, count, [&](int i) { return shared.keys[i]; }, place_at, chosen);
}

void index_top(Tensor selection, Tensor logits, Tensor lengths) {
  const Call call(logits, "logits");
  const Rows<float> rows = call.rows<float>(logits, "logits", {call.tokens, kAny});
  const int64_t width = logits.size(1);
  STD_TORCH_CHECK(width % 4 == 0 && width <= kLongest, "a row must have a multiple of 4 logits up to ", kLongest,
                  ", not ", width);
  const unsigned blocks = call.tokens <= 16 ? 4 : 2;  // so that all clusters run at once
  const int shared_bytes = sizeof(Shared) + (width + kRun - 1) / kRun * (kRun / 8);
  call.launch(select_top, {dim3(blocks, call.tokens), kThreads, shared_bytes, blocks}, rows,
              call.whole<int32_t>(lengths, "lengths", {call.tokens}, 4), static_cast<int>(width),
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
