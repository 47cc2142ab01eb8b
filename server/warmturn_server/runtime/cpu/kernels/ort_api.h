/* The part of ONNX Runtime's C ABI that the operators use, since the wheels ship no header.
   The API is an append-only table of function pointers, so an entry's index never changes. */
#pragma once

#include <stddef.h>
#include <stdint.h>

enum { ORT_ABI_VERSION = 17 }; /* the first with ParallelFor */
enum { ORT_FAIL = 1, ORT_INVALID_ARGUMENT = 2 };
enum { TENSOR_ANY = 0, TENSOR_FP32 = 1, TENSOR_UINT8 = 2, TENSOR_INT32 = 6, TENSOR_INT64 = 7 };
enum { TENSOR_FP16 = 10, TENSOR_BF16 = 16 };

typedef struct OrtStatus OrtStatus; /* NULL is success */
typedef struct OrtValue OrtValue;
typedef struct OrtShape OrtShape;
typedef struct OrtDomain OrtDomain;
typedef struct OrtOptions OrtOptions;
typedef struct OrtNode OrtNode;
typedef struct OrtContext OrtContext;
typedef struct OrtOperator OrtOperator;
typedef void (*OrtEntry)(void);

typedef struct {
    const OrtEntry *(*table)(uint32_t version);
} OrtApiBase;

struct OrtOperator {
    uint32_t version;
    OrtEntry create_without_status;
    const char *(*name)(const OrtOperator *);
    const char *(*provider)(const OrtOperator *);
    int (*input_type)(const OrtOperator *, size_t);
    size_t (*input_count)(const OrtOperator *);
    int (*output_type)(const OrtOperator *, size_t);
    size_t (*output_count)(const OrtOperator *);
    OrtEntry compute_without_status;
    void (*destroy)(void *kernel);
    int (*input_optionality)(const OrtOperator *, size_t);
    int (*output_optionality)(const OrtOperator *, size_t);
    int (*input_memory)(const OrtOperator *, size_t);
    int (*variadic_queries[4])(const OrtOperator *); /* for inputs, then outputs: the fewest, and if of one type */
    OrtStatus *(*create)(const OrtOperator *, const OrtEntry *, const OrtNode *, void **kernel);
    OrtStatus *(*compute)(void *kernel, OrtContext *);
    OrtEntry optional_queries[7];
};

extern const OrtEntry *ort_table;

#define EXPORT __attribute__((visibility("default")))
#define TRY(call) \
    do { \
        OrtStatus *failure = (call); \
        if (failure) return failure; \
    } while (0)

#define ORT_ENTRY(index, result, ...) ((result(*)(__VA_ARGS__))ort_table[index])
#define ort_status ORT_ENTRY(0, OrtStatus *, int, const char *)                      /* CreateStatus */
#define ort_new_domain ORT_ENTRY(26, OrtStatus *, const char *, OrtDomain **)        /* CreateCustomOpDomain */
#define ort_add_operator ORT_ENTRY(27, OrtStatus *, OrtDomain *, const OrtOperator *) /* CustomOpDomain_Add */
#define ort_add_domain ORT_ENTRY(28, OrtStatus *, OrtOptions *, OrtDomain *)         /* AddCustomOpDomain */
#define ort_data ORT_ENTRY(51, OrtStatus *, OrtValue *, void **)                     /* GetTensorMutableData */
#define ort_element_type ORT_ENTRY(60, OrtStatus *, const OrtShape *, int *)         /* GetTensorElementType */
#define ort_rank ORT_ENTRY(61, OrtStatus *, const OrtShape *, size_t *)              /* GetDimensionsCount */
#define ort_dims ORT_ENTRY(62, OrtStatus *, const OrtShape *, int64_t *, size_t)     /* GetDimensions */
#define ort_shape ORT_ENTRY(65, OrtStatus *, const OrtValue *, OrtShape **)          /* GetTensorTypeAndShape */
/* KernelInfoGetAttribute_int64 */
#define ort_int_attribute ORT_ENTRY(86, OrtStatus *, const OrtNode *, const char *, int64_t *)
/* KernelContext_GetInput and KernelContext_GetOutput */
#define ort_input ORT_ENTRY(90, OrtStatus *, const OrtContext *, size_t, OrtValue **)
#define ort_output ORT_ENTRY(91, OrtStatus *, OrtContext *, size_t, const int64_t *, size_t, OrtValue **)
#define ort_free_shape ORT_ENTRY(99, void, OrtShape *) /* ReleaseTensorTypeAndShapeInfo */
/* KernelContext_ParallelFor */
#define ort_parallel_for \
    ORT_ENTRY(274, OrtStatus *, const OrtContext *, void (*)(void *, size_t), size_t, size_t, void *)
