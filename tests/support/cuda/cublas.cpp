/* A double of cuBLASLt. It knows only what its descriptors say, and refuses what the library's documentation does. */

#include <cublasLt.h>

#include <cstring>
#include <map>
#include <vector>

#include "double.h"

namespace {

constexpr cublasStatus_t DONE = CUBLAS_STATUS_SUCCESS, INVALID = CUBLAS_STATUS_INVALID_VALUE;

struct described {
    std::map<int, std::pair<size_t, int64_t>> attributes; /* the size that each takes, and its value */
    int type, scale_type;
    int64_t rows, columns, leading;

    int64_t operator[](int attribute) const { return attributes.at(attribute).second; }

    cublasStatus_t set(int attribute, const void *value, size_t size) {
        REQUIRE(attributes.count(attribute) && attributes[attribute].first == size, INVALID);
        attributes[attribute].second = size == 4 ? *(const int32_t *)value : *(const int64_t *)value;
        return DONE;
    }

    size_t item_bytes() const { return type == CUDA_R_64F ? 8 : type == CUDA_R_32F ? 4 : 2; }
    int64_t batch() const { return (*this)[CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT]; }

    size_t offset(int64_t number, int64_t row, int64_t column) const {
        return (number * (*this)[CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET] + column * leading + row) * item_bytes();
    }

    bool fits(const void *start, uint64_t alignment) const {
        return (size_t)start % alignment == 0 && is_on_card(start, offset(batch() - 1, rows, columns - 1));
    }

    double get(const char *place) const {
        return type == CUDA_R_64F   ? *(const double *)place
               : type == CUDA_R_32F ? *(const float *)place
               : type == CUDA_R_16F ? __half2float(*(const __half *)place)
                                    : __bfloat162float(*(const __nv_bfloat16 *)place);
    }

    void put(char *place, double x) const {
        if (type == CUDA_R_64F) *(double *)place = x;
        else if (type == CUDA_R_32F) *(float *)place = x;
        else if (type == CUDA_R_16F) *(__half *)place = __float2half_rn(x);
        else *(__nv_bfloat16 *)place = __float2bfloat16_rn(x);
    }
};

described &of(const void *handle) { return *(described *)handle; }

struct problem {
    described how, a, b, c, d;

    bool turns(int attribute) const { return how[attribute] == CUBLAS_OP_T; }
    int64_t depth() const { return turns(CUBLASLT_MATMUL_DESC_TRANSA) ? a.rows : a.columns; }

    cublasStatus_t check() const {
        const bool turns_a = turns(CUBLASLT_MATMUL_DESC_TRANSA), turns_b = turns(CUBLASLT_MATMUL_DESC_TRANSB);
        REQUIRE(has_context(), CUBLAS_STATUS_NOT_INITIALIZED);
        REQUIRE(d.rows == (turns_a ? a.columns : a.rows) && d.columns == (turns_b ? b.rows : b.columns), INVALID);
        REQUIRE(depth() == (turns_b ? b.columns : b.rows) && c.rows == d.rows && c.columns == d.columns, INVALID);
        for (const described *each : {&a, &b, &c, &d})
            REQUIRE(each->leading >= each->rows && each->batch() == d.batch(), INVALID);
        const bool is_double = a.type == CUDA_R_64F;
        REQUIRE(how.type == (is_double ? CUBLAS_COMPUTE_64F : CUBLAS_COMPUTE_32F), INVALID);
        REQUIRE(how.scale_type == (is_double ? CUDA_R_64F : CUDA_R_32F), INVALID);
        REQUIRE(a.type == b.type && c.type == d.type && (d.type == a.type || d.type == how.scale_type), INVALID);
        return DONE;
    }

    /* With the depth as its rows' run. */
    std::vector<double> gathered(const described &each, const void *start, int64_t number, bool by_columns) const {
        std::vector<double> all(each.rows * each.columns);
        for (int64_t column = 0; column < each.columns; column++)
            for (int64_t row = 0; row < each.rows; row++)
                all[by_columns ? column * each.rows + row : row * each.columns + column] =
                    each.get((const char *)start + each.offset(number, row, column));
        return all;
    }

    void compute(const void *in_a, const void *in_b, const char *added, char *in_d) const {
        for (int64_t number = 0, deep = depth(); number < d.batch(); number++) {
            const auto left = gathered(a, in_a, number, turns(CUBLASLT_MATMUL_DESC_TRANSA));
            const auto right = gathered(b, in_b, number, !turns(CUBLASLT_MATMUL_DESC_TRANSB));
            for (int64_t column = 0; column < d.columns; column++)
                for (int64_t row = 0; row < d.rows; row++) {
                    double total = added ? c.get(added + c.offset(number, row, column)) : 0;
                    for (int64_t k = 0; k < deep; k++) total += left[row * deep + k] * right[column * deep + k];
                    d.put(in_d + d.offset(number, row, column), total);
                }
        }
    }
};

constexpr cublasLtMatmulPreferenceAttributes_t ALIGNMENTS[] = {
    CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
    CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES};

}

#define DESTROYS(name, type) \
    cublasStatus_t name(type handle) { return delete &of(handle), DONE; }
#define SETS(name, type, kind) \
    cublasStatus_t name(type handle, kind attribute, const void *value, size_t size) { return of(handle).set(attribute, value, size); }

DESTROYS(cublasLtDestroy, cublasLtHandle_t)
DESTROYS(cublasLtMatmulDescDestroy, cublasLtMatmulDesc_t)
DESTROYS(cublasLtMatrixLayoutDestroy, cublasLtMatrixLayout_t)
DESTROYS(cublasLtMatmulPreferenceDestroy, cublasLtMatmulPreference_t)
SETS(cublasLtMatmulDescSetAttribute, cublasLtMatmulDesc_t, cublasLtMatmulDescAttributes_t)
SETS(cublasLtMatrixLayoutSetAttribute, cublasLtMatrixLayout_t, cublasLtMatrixLayoutAttribute_t)
SETS(cublasLtMatmulPreferenceSetAttribute, cublasLtMatmulPreference_t, cublasLtMatmulPreferenceAttributes_t)

size_t cublasLtGetVersion() { return CUBLAS_VERSION; }

cublasStatus_t cublasLtCreate(cublasLtHandle_t *handle) {
    REQUIRE(has_context(), CUBLAS_STATUS_NOT_INITIALIZED);
    return *handle = (cublasLtHandle_t) new described, DONE;
}

cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t *handle, cublasComputeType_t compute, cudaDataType_t scale) {
    const std::pair<size_t, int64_t> plain = {4, CUBLAS_OP_N};
    *handle = (cublasLtMatmulDesc_t) new described{
        {{CUBLASLT_MATMUL_DESC_TRANSA, plain}, {CUBLASLT_MATMUL_DESC_TRANSB, plain}}, compute, scale};
    return DONE;
}

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t *handle, cudaDataType type, uint64_t rows,
                                          uint64_t columns, int64_t leading) {
    REQUIRE(type == CUDA_R_16F || type == CUDA_R_16BF || type == CUDA_R_32F || type == CUDA_R_64F, INVALID);
    *handle = (cublasLtMatrixLayout_t) new described{
        {{CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, {4, 1}}, {CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, {8, 0}}},
        type, 0, (int64_t)rows, (int64_t)columns, leading};
    return DONE;
}

cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t *handle) {
    *handle = (cublasLtMatmulPreference_t) new described{
        {{CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, {8, 0}},
         {CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, {4, CUBLASLT_REDUCTION_SCHEME_MASK}}}};
    for (int each : ALIGNMENTS) of(*handle).attributes[each] = {4, 256};
    return DONE;
}

/* Its algorithm needs all the alignment and all the workspace that it was promised. */
cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t, cublasLtMatmulDesc_t how, cublasLtMatrixLayout_t a,
                                              cublasLtMatrixLayout_t b, cublasLtMatrixLayout_t c,
                                              cublasLtMatrixLayout_t d, cublasLtMatmulPreference_t wish, int wanted,
                                              cublasLtMatmulHeuristicResult_t results[], int *count) {
    if (const cublasStatus_t status = problem{of(how), of(a), of(b), of(c), of(d)}.check()) return status;
    REQUIRE(wanted > 0, INVALID);
    REQUIRE(of(wish)[CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK] == CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE, INVALID);
    if (emulated.has_no_algorithms) return *count = 0, CUBLAS_STATUS_NOT_SUPPORTED;
    static_assert(sizeof(*results) == 96);
    results[0] = {{}, (size_t)of(wish)[CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES], DONE, 1};
    for (int i = 0; i < 4; i++) results[0].algo.data[i] = of(wish)[ALIGNMENTS[i]];
    results[0].algo.data[4] = results[0].workspaceSize;
    return *count = 1, DONE;
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t, cublasLtMatmulDesc_t how, const void *alpha, const void *in_a,
                              cublasLtMatrixLayout_t a, const void *in_b, cublasLtMatrixLayout_t b, const void *beta,
                              const void *in_c, cublasLtMatrixLayout_t c, void *in_d, cublasLtMatrixLayout_t d,
                              const cublasLtMatmulAlgo_t *algorithm, void *workspace, size_t workspace_bytes,
                              cudaStream_t stream) {
    const problem all = {of(how), of(a), of(b), of(c), of(d)};
    const described scales = {{}, all.how.scale_type};
    const uint64_t *const needs = algorithm->data;
    if (const cublasStatus_t status = all.check()) return status;
    const double kept = scales.get((const char *)beta);
    REQUIRE(scales.get((const char *)alpha) == 1 && (kept == 0 || kept == 1), INVALID);
    REQUIRE(in_c != in_d || all.c.leading == all.d.leading, INVALID);
    /* The library would take these, but with an old and slow kernel. */
    for (const described *each : {&all.a, &all.b, &all.c, &all.d})
        REQUIRE(each->offset(0, 0, 1) % 16 == 0 && each->offset(1, 0, 0) % 16 == 0, INVALID);
    for (const void *start : {in_a, in_b, in_c, (const void *)in_d}) REQUIRE((size_t)start % 16 == 0, INVALID);
    REQUIRE(all.a.fits(in_a, needs[0]) && all.b.fits(in_b, needs[1]), INVALID);
    REQUIRE(all.c.fits(in_c, needs[2]) && all.d.fits(in_d, needs[3]), INVALID);
    REQUIRE(workspace_bytes >= needs[4] && (size_t)workspace % 256 == 0 && is_on_card(workspace, workspace_bytes), INVALID);
    const CUresult status = enqueue(stream, [=] {
        memset(workspace, 0xff, 1 << 16), memset((char *)workspace + workspace_bytes - 256, 0xff, 256);
        return emulated.matmuls++, all.compute(in_a, in_b, kept ? (const char *)in_c : nullptr, (char *)in_d), CUDA_SUCCESS;
    });
    return status ? CUBLAS_STATUS_EXECUTION_FAILED : DONE;
}
