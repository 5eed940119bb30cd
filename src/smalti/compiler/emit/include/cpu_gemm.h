// total += left @ right. This text is repeated for each SM_NUMBER that a program multiplies in, and is inlined where
// sizes and strides are constants. The sums are of SM_SUM, which is as wide.
//
// A few columns of `right` at a time are packed into a panel that stays in the first-level cache. Each patch of
// SM_ROWS rows of `total` under that panel is summed in vector registers, SM_VECTORS to a row.
#ifndef SM_ROWS
#define SM_ROWS 6
#define SM_DOT_ROWS 4
#if defined(__AVX512F__)
enum { SM_VECTOR_BYTES = 64, SM_VECTORS = 4, SM_DEPTH = 128 };
#elif defined(__AVX__)
enum { SM_VECTOR_BYTES = 32, SM_VECTORS = 2, SM_DEPTH = 256 };
#elif defined(__aarch64__)
enum { SM_VECTOR_BYTES = 16, SM_VECTORS = 4, SM_DEPTH = 256 };
#else
enum { SM_VECTOR_BYTES = 16, SM_VECTORS = 2, SM_DEPTH = 256 };
#endif
#define SM_UNROLLED _Pragma("GCC unroll 12")
#define SM_LANES ((int)(SM_VECTOR_BYTES / sizeof(SM_NUMBER)))
#define SM_PATCH_ROWS(n) ((n) <= SM_LANES ? 2 * SM_ROWS : SM_ROWS)  // enough sums to hide an addition's latency
#define SM_JOIN(name, type) sm_##name##_##type
#define SM_NAME(name, type) SM_JOIN(name, type)
#define SM(name) SM_NAME(name, SM_NUMBER)
#define SM_TOTAL(name) SM_NAME(name, SM_SUM)
// AVX-512 multiplies two bfloat16 in each word, at twice float32's rate. Not so on the processors that have AMX.
#if defined(__AVX512BF16__) && !defined(__AMX_BF16__)
#define SM_MULTIPLIES_PAIRS 1
#endif
typedef unsigned sm_pair __attribute__((aligned(2)));

// Tiles that will soon be loaded. The next gemm prefetches them, a share before each of its `patches`.
enum { SM_MOST_EXPECTED = 4, SM_LINE = 64 };
typedef struct {
  struct { const char* at; sm_i64 apart; int rows, bytes; } tiles[SM_MOST_EXPECTED];
  int count, patches;
} sm_expected;
#define SM_EXPECT(...) \
  if (sm_ahead.count < SM_MOST_EXPECTED) sm_ahead.tiles[sm_ahead.count++] = (__typeof__(*sm_ahead.tiles)){__VA_ARGS__}

static __attribute__((noinline)) void sm_fetch_share(sm_expected* ahead) {
  const int patches = ahead->patches--;
  for (__typeof__(*ahead->tiles)* tile = ahead->tiles; tile < ahead->tiles + ahead->count; tile++)
    for (int share = (tile->rows + patches - 1) / patches; share; share--, tile->rows--, tile->at += tile->apart)
      for (int byte = 0; byte < tile->bytes; byte += SM_LINE) __builtin_prefetch(tile->at + byte, 0, 2);
}
#endif

typedef SM_NUMBER SM(vector) __attribute__((vector_size(SM_VECTOR_BYTES), aligned(_Alignof(SM_NUMBER))));

// A matrix's first element, and the distances to the next row and the next column.
typedef struct {
  SM_NUMBER* at;
  sm_i64 down, across;
} SM(matrix);

SM_INLINE SM_TOTAL(vector) SM(add)(SM_TOTAL(vector) sum, SM(vector) left, SM(vector) right) {
#ifdef SM_IS_PAIR
  __asm__("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(left), "v"(right));
  return sum;
#else
  return sum + left * right;
#endif
}

SM_INLINE void SM(patch)(
    int m, int n, int k, SM(matrix) left, const SM(vector)* panel, SM_TOTAL(matrix) total, bool clear) {
  const int vectors = (n + SM_LANES - 1) / SM_LANES;
  SM_TOTAL(vector) sums[2 * SM_ROWS][SM_VECTORS] = {0};
  _Pragma("GCC unroll 4") for (int step = 0; step < k; step++, panel += SM_VECTORS, left.at += left.across)
    SM_UNROLLED for (int i = 0; i < m; i++)
      SM_UNROLLED for (int j = 0; j < vectors; j++)
        sums[i][j] = SM(add)(sums[i][j], left.at[i * left.down] - (SM(vector)){0}, panel[j]);
  SM_UNROLLED for (int i = 0; i < m; i++)
    SM_UNROLLED for (int j = 0; j < vectors; j++) {
      SM_SUM* place = total.at + i * total.down + j * SM_LANES;
      const SM_TOTAL(vector) sum = sums[i][j];
      if ((j + 1) * SM_LANES <= n) *(SM_TOTAL(vector)*)place = clear ? sum : *(SM_TOTAL(vector)*)place + sum;
      else for (int lane = 0; lane < n % SM_LANES; lane++) place[lane] = clear ? sum[lane] : place[lane] + sum[lane];
    }
}

// Transposes a square of SM_LANES a side into a panel. Each riffle of its two halves turns an element's position by a
// bit, and compilers make vector shuffles of it.
static __attribute__((noinline)) void SM(turn)(const SM_NUMBER* restrict from, sm_i64 apart, SM_NUMBER* restrict to) {
  enum { HALF = SM_LANES * SM_LANES / 2 };
  union { SM(vector) rows[SM_LANES]; SM_NUMBER all[2 * HALF]; } now, next;
  for (int i = 0; i < SM_LANES; i++) now.rows[i] = *(const SM(vector)*)(from + i * apart);
  SM_UNROLLED for (int turned = 1; turned < SM_LANES; turned *= 2, now = next)
    for (int i = 0; i < HALF; i++) next.all[2 * i] = now.all[i], next.all[2 * i + 1] = now.all[HALF + i];
  for (int i = 0; i < SM_LANES; i++) ((SM(vector)*)to)[i * SM_VECTORS] = now.rows[i];
}

SM_INLINE void SM(panel)(
    int m, int n, int k, SM(matrix) left, SM(matrix) right, SM_TOTAL(matrix) total, bool clear, sm_expected* ahead) {
  _Alignas(64) SM_NUMBER panel[SM_DEPTH][SM_VECTORS * SM_LANES];
  const int turned = right.down == 1 && n % SM_LANES == 0 ? k - k % SM_LANES : 0;
  for (int j = 0; j < n; j += SM_LANES)
    for (int step = 0; step < turned; step += SM_LANES)
      SM(turn)(right.at + step + j * right.across, right.across, &panel[step][j]);
  for (int step = turned; step < k; step++) {
    for (int j = 0; j < n; j++) panel[step][j] = right.at[step * right.down + j * right.across];
    for (int j = n; j % SM_LANES; j++) panel[step][j] = 0;
  }
  const int rows = SM_PATCH_ROWS(n);
  for (int i = 0; i < m / rows; i++, left.at += rows * left.down, total.at += rows * total.down) {
    if (ahead->count && ahead->patches > 0) sm_fetch_share(ahead);
    SM(patch)(rows, n, k, left, (const SM(vector)*)panel, total, clear);
  }
  if (m % rows) SM(patch)(m % rows, n, k, left, (const SM(vector)*)panel, total, clear);
}

SM_INLINE void SM(slab)(
    int m, int n, int k, SM(matrix) left, SM(matrix) right, SM_TOTAL(matrix) total, bool clear, sm_expected* ahead) {
  const int width = SM_VECTORS * SM_LANES;
  for (int j = 0; j < n / width; j++, right.at += width * right.across, total.at += width)
    SM(panel)(m, width, k, left, right, total, clear, ahead);
  if (n % width) SM(panel)(m, n % width, k, left, right, total, clear, ahead);
}

// For fewer columns than a vector has lanes, the lanes run along k, and nothing is packed.
SM_INLINE void SM(dots)(int m, int n, int k, SM(matrix) left, SM(matrix) right, SM_TOTAL(matrix) total, bool clear) {
  SM_TOTAL(vector) sums[SM_DOT_ROWS][SM_LANES] = {0};
  for (int step = 0; step < k; step += SM_LANES)
    SM_UNROLLED for (int i = 0; i < m; i++) {
      const SM_NUMBER* row = left.at + i * left.down + step;
      __builtin_prefetch(row + m * left.down, 0, 2);
      SM_UNROLLED for (int j = 0; j < n; j++)
        sums[i][j] = SM(add)(sums[i][j], *(SM(vector)*)row, *(SM(vector)*)(right.at + j * right.across + step));
    }
  SM_UNROLLED for (int i = 0; i < m; i++)
    SM_UNROLLED for (int j = 0; j < n; j++) {
      typedef SM_SUM part_type __attribute__((vector_size(16)));
      const union { SM_TOTAL(vector) all; part_type parts[SM_VECTOR_BYTES / 16]; } lanes = {sums[i][j]};
      part_type folded = {0};
      SM_UNROLLED for (int part = 0; part < SM_VECTOR_BYTES / 16; part++) folded += lanes.parts[part];
      SM_SUM sum = clear ? 0 : total.at[i * total.down + j];
      SM_UNROLLED for (int lane = 0; lane < 16 / (int)sizeof sum; lane++) sum += folded[lane];
      total.at[i * total.down + j] = sum;
    }
}

SM_INLINE void SM(gemm)(
    int m, int n, int k, SM(matrix) left, SM(matrix) right, SM_TOTAL(matrix) total, bool clear, sm_expected* ahead) {
  if (n < SM_LANES && left.across == 1 && right.down == 1 && k % SM_LANES == 0 && k >= SM_DEPTH) {
    const int fitting = SM_ROWS * SM_VECTORS / n, rows = fitting < SM_DOT_ROWS ? fitting : SM_DOT_ROWS;
    for (int i = 0; i < m / rows; i++, left.at += rows * left.down, total.at += rows * total.down)
      SM(dots)(rows, n, k, left, right, total, clear);
    if (m % rows) SM(dots)(m % rows, n, k, left, right, total, clear);
    ahead->count = 0;
    return;
  }
  const int width = SM_VECTORS * SM_LANES, panels = (n + width - 1) / width, slabs = (k + SM_DEPTH - 1) / SM_DEPTH;
  ahead->patches = m / SM_PATCH_ROWS(n) * panels * slabs;
  for (int part = 0; part < k / SM_DEPTH; part++, clear = false) {
    SM(slab)(m, n, SM_DEPTH, left, right, total, clear, ahead);
    left.at += SM_DEPTH * left.across, right.at += SM_DEPTH * right.down;
  }
  if (k % SM_DEPTH || !k) SM(slab)(m, n, k % SM_DEPTH, left, right, total, clear, ahead);
  ahead->count = 0;
}
