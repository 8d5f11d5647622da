// The hand-written part of every generated kernel. A kernel's source takes only the sections that
// it uses. Each section starts with a line that lists the names that it defines.

//: wrapping_add wrapping_sub wrapping_mul wrapping_shl
// NumPy's integers wrap around. In C++, only unsigned ones may.
template <class T> __device__ T wrapping_add(T a, T b) { return (unsigned long long)a + b; }
template <class T> __device__ T wrapping_sub(T a, T b) { return (unsigned long long)a - b; }
template <class T> __device__ T wrapping_mul(T a, T b) { return (unsigned long long)a * b; }
template <class T> __device__ T wrapping_shl(T a, T b) { return (unsigned long long)a << b; }

//: bit_cast
template <class To, class From> __device__ To bit_cast(From from) {
  To to = {};
  memcpy(&to, &from, sizeof(To) < sizeof(From) ? sizeof(To) : sizeof(From));
  return to;
}

//: INF NOT_A_NUMBER
#define INF __int_as_float(0x7f800000)
#define NOT_A_NUMBER __int_as_float(0x7fc00000)

//: minimum
// As in NumPy, and unlike in fmin, a NaN wins.
template <class T> __device__ T minimum(T a, T b) { return b < a ? b : a; }
__device__ inline double minimum(double a, double b) { return a != a || b != b ? a + b : fmin(a, b); }
__device__ inline float minimum(float a, float b) {
#if __CUDA_ARCH__ >= 800
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
#else
  return a != a || b != b ? a + b : fminf(a, b);
#endif
}

//: maximum
// As in NumPy, and unlike in fmax, a NaN wins.
template <class T> __device__ T maximum(T a, T b) { return a < b ? b : a; }
__device__ inline double maximum(double a, double b) { return a != a || b != b ? a + b : fmax(a, b); }
__device__ inline float maximum(float a, float b) {
#if __CUDA_ARCH__ >= 800
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
#else
  return a != a || b != b ? a + b : fmaxf(a, b);
#endif
}

//: Symmetric
struct Symmetric {};  // Marks an operator whose result does not depend on the order of its operands.

//: Add
struct Add : Symmetric {
  template <class T> __device__ T operator()(T a, T b) const { return wrapping_add(a, b); }
  __device__ float operator()(float a, float b) const { return a + b; }
  __device__ double operator()(double a, double b) const { return a + b; }
};

//: Mul
struct Mul : Symmetric {
  template <class T> __device__ T operator()(T a, T b) const { return wrapping_mul(a, b); }
  __device__ float operator()(float a, float b) const { return a * b; }
  __device__ double operator()(double a, double b) const { return a * b; }
};

//: Min
struct Min : Symmetric { template <class T> __device__ T operator()(T a, T b) const { return minimum(a, b); } };

//: Max
struct Max : Symmetric { template <class T> __device__ T operator()(T a, T b) const { return maximum(a, b); } };

//: And
struct And : Symmetric { template <class T> __device__ T operator()(T a, T b) const { return a & b; } };

//: Or
struct Or : Symmetric { template <class T> __device__ T operator()(T a, T b) const { return a | b; } };

//: Xor
struct Xor : Symmetric { template <class T> __device__ T operator()(T a, T b) const { return a ^ b; } };

//: fill
template <class T, int N, class U> __device__ void fill(T (&items)[N], U value) {
#pragma unroll
  for (int k = 0; k < N; k++) items[k] = value;
}

//: Vector load store
// N neighbouring elements in one access of up to 16 bytes. At the end of an array, where only
// `count` are left, they go one by one.
template <class T, int N> struct alignas(sizeof(T) * N) Vector { T at[N]; };

template <int N, class T, class Size = int>
__device__ void load(T* items, const T* from, Size count = N) {
  if (count >= N) {
    const Vector<T, N> vector = *(const Vector<T, N>*)from;
#pragma unroll
    for (int k = 0; k < N; k++) items[k] = vector.at[k];
  } else {
#pragma unroll
    for (int k = 0; k < N - 1; k++) if (k < count) items[k] = from[k];
  }
}

template <int N, class T, class Size = int>
__device__ void store(T* to, const T* items, Size count = N) {
  if (count >= N) {
    Vector<T, N> vector;
#pragma unroll
    for (int k = 0; k < N; k++) vector.at[k] = items[k];
    *(Vector<T, N>*)to = vector;
  } else {
#pragma unroll
    for (int k = 0; k < N - 1; k++) if (k < count) to[k] = items[k];
  }
}

//: Staging
// Each lane of a warp wants N neighbouring elements, too many for one access. So the warp moves all
// 32 * N of them with coalesced accesses of WIDTH elements, and they change hands in shared memory.
template <class T, int N, int WIDTH> struct Staging {
  static constexpr int BYTES = N * sizeof(T), EVEN = BYTES & -BYTES;
  static constexpr int PIECE = (EVEN < 16 ? EVEN : 16) / sizeof(T), STEPS = (N + WIDTH - 1) / WIDTH;
  char* tile;

  // Lanes that are an even number of 16-byte pieces apart would meet in a bank: swizzle the pieces.
  __device__ T* at(int element) const {
    const int byte = element * sizeof(T), mask = EVEN <= 16 ? 0 : EVEN >= 128 ? 7 : EVEN / 16 - 1;
    return (T*)(tile + (byte ^ (byte / (EVEN > 128 ? EVEN : 128) & mask) * 16));
  }

  __device__ void read(T* items, const T* from, long long left) const {
    const int lane = threadIdx.x % 32, count = left < 0 ? 0 : left < 32 * N ? left : 32 * N;
    T passing[STEPS][WIDTH] = {};
#pragma unroll
    for (int k = 0, e = lane * WIDTH; k < STEPS; k++, e += 32 * WIDTH)
      load<WIDTH>(passing[k], from + e, count - e);
#pragma unroll
    for (int k = 0, e = lane * WIDTH; k < STEPS; k++, e += 32 * WIDTH)
      if (e < 32 * N) store<WIDTH>(at(e), passing[k]);
    __syncwarp();
#pragma unroll
    for (int k = 0; k < N; k += PIECE) load<PIECE>(items + k, at(lane * N + k));
    __syncwarp();
  }

  __device__ void write(T* to, const T* items, long long left) const {
    const int lane = threadIdx.x % 32, count = left < 0 ? 0 : left < 32 * N ? left : 32 * N;
#pragma unroll
    for (int k = 0; k < N; k += PIECE) store<PIECE>(at(lane * N + k), items + k);
    __syncwarp();
#pragma unroll
    for (int k = 0, e = lane * WIDTH; k < STEPS; k++, e += 32 * WIDTH) {
      if (e >= count) continue;
      T passing[WIDTH];
      load<WIDTH>(passing, at(e));
      store<WIDTH>(to + e, passing, count - e);
    }
    __syncwarp();
  }
};

//: Group
// SIZE threads that work on one row: part of a warp, a warp, or a block. They are STRIDE threads
// apart, so that STRIDE groups, side by side, can work on neighbouring columns.
template <int SIZE, int STRIDE_ = 1> struct Group {
  static constexpr int STRIDE = STRIDE_, THREADS = SIZE * STRIDE;
  static constexpr int LANES = THREADS < 32 ? SIZE : 32 / STRIDE, WARPS = SIZE / LANES;
  unsigned *exchange, *spare;  // Shared memory for one value a warp. Two, so one barrier will do.

  __device__ int rank() const { return threadIdx.x / STRIDE % SIZE; }
  __device__ int lane() const { return rank() % LANES; }
  __device__ int warp() const { return rank() / LANES; }
  __device__ int column() const { return threadIdx.x % STRIDE; }
  __device__ unsigned mask() const {
    return THREADS >= 32 ? ~0u : ((1u << THREADS % 32) - 1) << (threadIdx.x % 32 / THREADS * THREADS);
  }
  __device__ void sync() const { if (WARPS > 1) __syncthreads(); else __syncwarp(mask()); }
  __device__ bool any(bool flag) const {
    return WARPS > 1 ? __syncthreads_or(flag) : __any_sync(mask(), flag);
  }

  // Where this thread's items start, if each warp takes VECTORS stripes of WIDTH items a lane.
  template <int VECTORS, int WIDTH> __device__ int first() const {
    return (warp() * VECTORS * LANES + lane()) * WIDTH;
  }
};

//: Words
// Any value as 32-bit words, which is what shuffles move and what a bank of shared memory holds.
template <class T> struct Words {
  static constexpr int COUNT = (sizeof(T) + 3) / 4;
  unsigned at[COUNT];
};

//: shuffle shuffle_xor shuffle_up
template <class T, class Move> __device__ T by_words(T value, Move move) {
  auto words = bit_cast<Words<T>>(value);
#pragma unroll
  for (int k = 0; k < words.COUNT; k++) words.at[k] = move(words.at[k]);
  return bit_cast<T>(words);
}

template <class G, class T> __device__ T shuffle(const G& group, T value, int lane) {
  const int source = lane * G::STRIDE + group.column(), width = G::LANES * G::STRIDE;
  return by_words(value, [&](unsigned word) { return __shfl_sync(group.mask(), word, source, width); });
}

template <class G, class T> __device__ T shuffle_xor(const G& group, T value, int distance) {
  return by_words(value, [&](unsigned word) { return __shfl_xor_sync(group.mask(), word, distance * G::STRIDE); });
}

template <class G, class T> __device__ T shuffle_up(const G& group, T value, int distance) {
  const int width = G::LANES * G::STRIDE;
  return by_words(value, [&](unsigned word) { return __shfl_up_sync(group.mask(), word, distance * G::STRIDE, width); });
}

//: post
// Each warp posts a value in shared memory. The result reads the value of any warp.
template <class G, class T> __device__ auto post(G& group, T value) {
  unsigned* const board = group.exchange + group.column();
  const auto words = bit_cast<Words<T>>(value);
#pragma unroll
  for (int k = 0; k < words.COUNT; k++)
    if (group.lane() == 0) board[(k * G::WARPS + group.warp()) * G::STRIDE] = words.at[k];
  __syncthreads();
  group = {group.spare, group.exchange};
  return [board](int warp) {
    Words<T> posted;
#pragma unroll
    for (int k = 0; k < posted.COUNT; k++) posted.at[k] = board[(k * G::WARPS + warp) * G::STRIDE];
    return bit_cast<T>(posted);
  };
}

//: from_leader
template <class G, class T> __device__ T from_leader(G& group, T value) {
  if constexpr (G::WARPS > 1) return post(group, value)(0);
  else return shuffle(group, value, 0);
}

//: warp_reduce
// A butterfly over each COUNT neighbouring lanes, in order. All of them get the very same result.
template <int COUNT, class G, class T, class Op>
__device__ T warp_reduce(const G& group, T value, Op op) {
#pragma unroll
  for (int distance = 1; distance < COUNT; distance *= 2) {
    const T other = shuffle_xor(group, value, distance);
    const bool is_right = !__is_base_of(Symmetric, Op) && (group.lane() & distance);
    value = op(T(is_right ? other : value), T(is_right ? value : other));
  }
  return value;
}

//: reduce reduce_warps
template <class G, class T, class Op> __device__ T reduce_warps(G& group, T total, Op op) {
  if constexpr (G::WARPS > 1) {
    const auto of_warp = post(group, total);
    if constexpr (G::WARPS <= G::LANES) {
      total = warp_reduce<G::WARPS>(group, of_warp(group.lane() % G::WARPS), op);
    } else {
      total = of_warp(0);
      for (int warp = 1; warp < G::WARPS; warp++) total = op(total, of_warp(warp));
    }
  }
  return total;
}

// One value from each thread of the group, combined in order. Every thread gets the result.
template <class G, class T, class Op> __device__ T reduce(G& group, T value, Op op) {
  return reduce_warps(group, warp_reduce<G::LANES>(group, value, op), op);
}

//: reduce_in_order
// The group's items combined in the order of their indices, for an operator that does not commute.
template <int WIDTH, class G, class T, int N, class Op>
__device__ T reduce_in_order(G& group, T (&items)[N], Op op) {
  T total;
#pragma unroll
  for (int first = 0; first < N; first += WIDTH) {
    T stripe = items[first];
#pragma unroll
    for (int k = 1; k < WIDTH; k++) stripe = op(stripe, items[first + k]);
    stripe = warp_reduce<G::LANES>(group, stripe, op);
    total = first == 0 ? stripe : op(total, stripe);
  }
  return reduce_warps(group, total, op);
}

//: warp_scan
// An inclusive scan over each COUNT neighbouring lanes, in log2(COUNT) steps.
template <int COUNT, class G, class T, class Op>
__device__ T warp_scan(const G& group, T value, Op op) {
#pragma unroll
  for (int distance = 1; distance < COUNT; distance *= 2) {
    const T left = shuffle_up(group, value, distance);
    if (group.lane() % COUNT >= distance) value = op(left, value);
  }
  return value;
}

//: Count
// Adds values that are 0 or 1. A warp scans those with one vote.
struct Count : Add {};

template <int COUNT, class G, class T> __device__ T scan_lanes(const G& group, T flag, Count) {
  return __popc(__ballot_sync(group.mask(), flag) << (31 - threadIdx.x % 32));
}

//: scan
template <int COUNT, class G, class T, class Op> __device__ T scan_lanes(const G& group, T value, Op op) {
  return warp_scan<COUNT>(group, value, op);
}

// An inclusive scan of the group's items, in place. `carry` knows what came before this chunk.
template <int WIDTH, class G, class T, int N, class Op, class Before>
__device__ void scan(G& group, T (&items)[N], Op op, T neutral, Before& carry) {
  T total = neutral, before_lane[N / WIDTH];
#pragma unroll
  for (int stripe = 0; stripe < N / WIDTH; stripe++) {
    T* const own = items + stripe * WIDTH;
#pragma unroll
    for (int k = 1; k < WIDTH; k++) own[k] = op(own[k - 1], own[k]);
    T upto = scan_lanes<G::LANES>(group, own[WIDTH - 1], op);
    if (stripe > 0) upto = op(total, upto);
    if constexpr (WIDTH > 1) {
      const T left = shuffle_up(group, upto, 1);
      before_lane[stripe] = group.lane() > 0 ? left : total;
    }
    own[WIDTH - 1] = upto;
    total = shuffle(group, upto, G::LANES - 1);
  }
  T before_warp = neutral;
  if constexpr (G::WARPS > 1) {
    const auto of_warp = post(group, total);
    if constexpr (G::WARPS <= G::LANES) {
      const T upto = warp_scan<G::WARPS>(group, of_warp(group.lane() % G::WARPS), op);
      const T left = shuffle(group, upto, (group.warp() + G::WARPS - 1) % G::WARPS);
      if (group.warp() > 0) before_warp = left;
      total = shuffle(group, upto, G::WARPS - 1);
    } else {
      total = of_warp(0);
      for (int warp = 1; warp < G::WARPS; warp++) {
        if (warp == group.warp()) before_warp = total;
        total = op(total, of_warp(warp));
      }
    }
  }
  const T before = op(carry.advance(group, total, op), before_warp);
#pragma unroll
  for (int stripe = 0; stripe < N / WIDTH; stripe++) {
    T* const own = items + stripe * WIDTH;
#pragma unroll
    for (int k = 0; k < WIDTH - 1; k++) own[k] = op(op(before, before_lane[stripe]), own[k]);
    own[WIDTH - 1] = op(before, own[WIDTH - 1]);
  }
}

//: Carry
// The total of the chunks that this group has scanned so far.
template <class T> struct Carry {
  T total;

  template <class G, class Op> __device__ T advance(G&, T chunk, Op op) {
    const T before = total;
    total = op(before, chunk);
    return before;
  }
};

//: load_relaxed store_relaxed
// Accesses that other blocks may race with.
__device__ inline unsigned long long load_relaxed(const unsigned long long* from) {
  unsigned long long word;
  asm volatile("ld.relaxed.gpu.u64 %0, [%1];" : "=l"(word) : "l"(from) : "memory");
  return word;
}

__device__ inline void store_relaxed(unsigned long long* to, unsigned long long word) {
  asm volatile("st.relaxed.gpu.u64 [%0], %1;" : : "l"(to), "l"(word) : "memory");
}

//: Ticket take_ticket
// Blocks start in no fixed order, so each draws its tile: then all earlier tiles are under way, and
// it is safe to wait for them. The last to draw starts a new epoch, which outdates every tile state.
struct Ticket { unsigned number, epoch; };

__device__ inline Ticket take_ticket(unsigned long long* dispenser) {
  __shared__ unsigned long long drawn;
  if (threadIdx.x == 0) {
    const unsigned long long word = drawn = atomicAdd(dispenser, 1ull);
    if ((unsigned)word == gridDim.x - 1) store_relaxed(dispenser, ((word >> 32) + 1) << 32);
  }
  __syncthreads();
  return {(unsigned)drawn, (unsigned)(drawn >> 32)};
}

//: LookBack
// Decoupled look-back (Merrill and Garland): a tile publishes its own total at once, then adds up
// those of the tiles before it until it meets one that has published its whole prefix. Every 32 bits
// of a value travel with their tag in one 64-bit word, so no fence is needed, whatever its size.
template <class T> struct LookBack {
  unsigned long long* states;
  Ticket ticket;
  int earlier;  // How many tiles of this row come before this one.
  T total;      // Neutral at first.

  template <class G, class Op> __device__ T advance(G& group, T own, Op op) {
    constexpr int WORDS = Words<T>::COUNT, RECORD = WORDS * G::STRIDE;
    unsigned long long* const state = states + (long long)ticket.number * RECORD + group.column() * WORDS;
    const unsigned OWN = 2 * ticket.epoch + 1, PREFIX = OWN + 1;
    const auto publish = [&](unsigned long long tag, T value) {
      const auto words = bit_cast<Words<T>>(value);
      for (int k = 0; k < WORDS; k++) if (group.lane() == 0) store_relaxed(state + k, tag << 32 | words.at[k]);
    };
    T before = total;
    if (group.warp() == 0) {
      if (earlier > 0) publish(OWN, own);
      bool is_done = earlier == 0;
      for (int back = G::LANES - group.lane(); !__all_sync(~0u, is_done); back += G::LANES) {
        auto words = bit_cast<Words<T>>(total);
        unsigned tag = OWN;
        for (bool is_ready = is_done || back > earlier; !is_ready;) {
          unsigned long long seen[WORDS];
          for (int k = 0; k < WORDS; k++) seen[k] = load_relaxed(state - (long long)back * RECORD + k);
          tag = seen[0] >> 32;
          is_ready = tag == OWN || tag == PREFIX;
          for (int k = 0; k < WORDS; k++) is_ready &= seen[k] >> 32 == tag, words.at[k] = seen[k];
        }
        const unsigned own_column = (unsigned)(0xffffffffull / ((1ull << G::STRIDE) - 1)) << group.column();
        const unsigned prefixes = __ballot_sync(~0u, tag == PREFIX) & own_column;
        const bool is_covered = prefixes >> threadIdx.x % 32 > 1;  // By a later tile's prefix.
        before = op(warp_reduce<G::LANES>(group, is_covered ? total : bit_cast<T>(words), op), before);
        is_done |= prefixes != 0;
      }
      publish(PREFIX, op(before, own));
    }
    if constexpr (G::WARPS > 1) before = from_leader(group, before);
    total = op(before, own);
    return before;
  }
};

//: is_last_block
// Whether all of `count` blocks have now arrived. If so, this one sees what the others wrote, and
// the counter is back at zero.
__device__ inline bool is_last_block(unsigned* arrivals, unsigned count) {
  bool is_last = false;
  __syncthreads();
  if (threadIdx.x == 0) {
    __threadfence();
    is_last = atomicInc(arrivals, count - 1) == count - 1;
    __threadfence();
  }
  return __syncthreads_or(is_last);
}

//: reduce_partials
// The results of `count` blocks, combined in order.
template <class G, class T, class Op>
__device__ T reduce_partials(G& group, const T* partials, int count, Op op, T total) {
  constexpr int SIZE = G::LANES * G::WARPS;
  const int share = (count + SIZE - 1) / SIZE;
#pragma unroll 4
  for (int k = 0; k < share; k++) {
    const int part = __is_base_of(Symmetric, Op) ? k * SIZE + group.rank() : group.rank() * share + k;
    if (part < count) total = op(total, partials[(long long)part * G::STRIDE + group.column()]);
  }
  return reduce(group, total, op);
}

//: Range share_of
// Where order matters, each of `count` workers takes neighbouring units of the range up to `end`.
template <class T> struct Range { T start, end; };

template <class T> __device__ Range<T> share_of(T end, T rank, T count, int unit) {
  const T units = (end + unit - 1) / unit, each = units / count, extra = units % count;
  const T first = rank * each + minimum(rank, extra);
  return {first * unit, minimum<T>((first + each + (rank < extra)) * unit, end)};
}

//: fail
// Tell the host that a check has failed. The thread does no more work, but meets every barrier.
__device__ inline bool fail(int* status, int check) {
  atomicExch(status, check);
  return true;
}

//: spare_buffer
// The first of a row of buffers that none of the `held` pointers, which a loop carries, points into.
template <class T, class... Held>
__device__ T* spare_buffer(T* buffer, long long size, const Held*... held) {
  for (int k = 0; k < (int)sizeof...(held); k++)
    if (((buffer <= held && held < buffer + size) || ...)) buffer += size;
  return buffer;
}

//: compare_and_swap
// Any update of a value of up to 8 bytes: try again until no other thread came in between. A value
// of 1 or 2 bytes is swapped as part of its 32-bit word.
template <class Word, class T, class Op> __device__ void compare_and_swap(T* at, T value, Op op) {
  const int misalignment = sizeof(T) < 4 ? (unsigned long long)at % 4 : 0, shift = 8 * misalignment;
  Word* const word = (Word*)((char*)at - misalignment);
  const Word mask = ~Word(0) >> 8 * (sizeof(Word) - sizeof(T)) << shift;
  for (Word seen = *(volatile Word*)word;;) {
    const T updated = op(bit_cast<T>(seen >> shift), value);
    const Word expected = seen, wanted = (seen & ~mask) | bit_cast<Word>(updated) << shift;
    if (wanted == expected || (seen = atomicCAS(word, expected, wanted)) == expected) return;
  }
}

//: with_lock
// Any update at all. A lock is held within one trip of the loop, so lanes cannot starve each other.
template <bool IS_SHARED, class Update> __device__ void with_lock(int* lock, Update update) {
  const auto fence = [] { if (IS_SHARED) __threadfence_block(); else __threadfence(); };
  for (bool is_done = false; !is_done;) {
    if (atomicCAS(lock, 0, 1) == 0) {
      fence();
      update();
      fence();
      atomicExch(lock, 0);
      is_done = true;
    }
  }
}

//: Run
// A thread's updates of one bin, one after another, become one update. So even if every key is the
// same, threads seldom meet at a bin.
template <class Bin, class T> struct Run {
  Bin bin = -1;
  T total = {};

  template <class Op, class Update> __device__ void add(Bin next, T value, Op op, Update update) {
    if (next == bin) {
      total = op(total, value);
    } else {
      if (bin >= 0) update(bin, total);
      bin = next, total = value;
    }
  }

  template <class G, class Op, class Update> __device__ void finish(const G& group, Op op, Update update) {
    if (__all_sync(group.mask(), bin >= 0 & bin == shuffle(group, bin, 0))) {
      total = warp_reduce<G::LANES>(group, total, op);
      if (group.lane() > 0) return;
    }
    if (bin >= 0) update(bin, total);
  }
};
