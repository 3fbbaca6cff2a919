/* libqdelta: linear attention, DeltaNet, Gated DeltaNet and Q-Delta, for C99 and later.
 *
 *   S' = Diag(exp(g)) S,   z = beta (v - S'^T x),   S = S' + k z^T,   o = scale S^T q
 *
 * In every struct, zero means absent or the default. Set `struct_size` to the size of the struct:
 * later versions add fields only at the end, and tell by the size which ones a caller has.
 * Enumerations are held in int32_t, so that the layout does not depend on the compiler.
 */
#ifndef QDELTA_H
#define QDELTA_H

#include <stddef.h>
#include <stdint.h>

#if defined(__GNUC__) && !defined(_WIN32)
#define QDELTA_API __attribute__((visibility("default")))
#else
#define QDELTA_API
#endif

#define QDELTA_MAX_RANK 5
#define QDELTA_WORKSPACE_ALIGNMENT 256

#ifdef __cplusplus
extern "C" {
#endif

typedef enum qdelta_status {
  QDELTA_OK = 0,
  QDELTA_INVALID_ARGUMENT = 1, /* nothing has been written */
  QDELTA_OUT_OF_MEMORY = 2,
  QDELTA_UNSUPPORTED = 3, /* this build or version of the library lacks what was asked for */
  QDELTA_FAILED = 4       /* anything else, such as an error of the CUDA runtime */
} qdelta_status;

enum qdelta_dtype {
  QDELTA_F32 = 0,
  QDELTA_F64 = 1,
  QDELTA_F16 = 2,
  QDELTA_BF16 = 3,
  QDELTA_I32 = 4,
  QDELTA_I64 = 5
};

enum qdelta_rule {
  QDELTA_RULE_AUTO = 0,     /* Q-Delta if lambda is given; else GDN or DeltaNet if beta is */
  QDELTA_RULE_LINEAR = 1,   /* x = 0. beta and decay are optional */
  QDELTA_RULE_DELTANET = 2, /* x = k. Needs beta, and takes no decay */
  QDELTA_RULE_GDN = 3,      /* x = k. Needs beta and decay */
  QDELTA_RULE_QDELTA = 4    /* x = k + lambda q. Needs beta and lambda; decay is optional */
};

/* Which of `few` heads serves head h of `many`. */
enum qdelta_head_map {
  QDELTA_HEADS_INTERLEAVED = 0, /* h / (many / few), as in FLA, transformers and ONNX */
  QDELTA_HEADS_TILED = 1        /* h mod few, as in ggml */
};

enum qdelta_state_layout {
  QDELTA_STATE_KV = 0, /* [N, Hv, K, V], as in FLA and ONNX */
  QDELTA_STATE_VK = 1  /* [N, Hv, V, K], as in ggml, vLLM and FlashInfer */
};

enum qdelta_method {
  QDELTA_METHOD_AUTO = 0,
  QDELTA_METHOD_RECURRENT = 1,
  QDELTA_METHOD_CHUNKED = 2
};

enum qdelta_precision {
  QDELTA_PRECISION_AUTO = 0, /* f64 if any tensor of the call is, else f32 */
  QDELTA_PRECISION_F32 = 1,
  QDELTA_PRECISION_F64 = 2,
  QDELTA_PRECISION_BF16 = 3 /* f32, but a CPU's matrix unit may round its operands to bf16 */
};

/* The caller's memory, on the executor's device. Inputs are never written. All zeros: absent. */
typedef struct qdelta_tensor {
  void* data;
  int32_t dtype; /* enum qdelta_dtype */
  int32_t rank;
  int64_t shape[QDELTA_MAX_RANK];
  int64_t strides[QDELTA_MAX_RANK]; /* in elements. All zeros mean row-major, unless `strided` */
  int64_t strided;                  /* take even all-zero strides as they are: one shared element */
} qdelta_tensor;

typedef struct qdelta_inputs {
  size_t struct_size;
  qdelta_tensor q;         /* [B, T, Hq, K]; Hq divides Hv, or is a multiple of it */
  qdelta_tensor k;         /* [B, T, Hk, K]; Hk divides Hv */
  qdelta_tensor v;         /* [B, T, Hv, V] */
  qdelta_tensor log_decay; /* g: [B, T, Hv], or [B, T, Hv, K] per key. -INFINITY is allowed */
  qdelta_tensor beta;      /* [B, T, Hv] or [B, T, 1] */
  qdelta_tensor lambda;    /* [B, T, Hv] or [B, T, 1] */
  qdelta_tensor x;         /* [B, T, Hk or Hv, K]: replaces the rule's x */

  /* [N + 1], integers: the bounds of packed sequences, with B = 1. Tokens after the last bound are
   * padding: they are not read, and their outputs and gradients are zero. */
  qdelta_tensor cu_seqlens;

  /* Gates as a layer's projections give them. Each stands in for the field that it yields. */
  struct {
    qdelta_tensor decay;        /* exp(g) itself */
    qdelta_tensor a;            /* g = -exp(a_log) softplus(a + dt_bias), shaped like log_decay */
    qdelta_tensor a_log;        /* [Hv], needed with a unless lower_bound is set */
    qdelta_tensor dt_bias;      /* [Hv] or [Hv, K], optional */
    qdelta_tensor beta_logit;   /* beta = beta_max sigmoid(beta_logit) */
    qdelta_tensor lambda_logit; /* lambda = sigmoid(lambda_logit) */
    double beta_max;            /* 0 means 1 */
  } raw;

  double scale;      /* multiplies the output. 0 means 1 / sqrt(K), unless `has_scale` */
  int32_t has_scale; /* take even a scale of 0 as it is */
  int32_t rule;      /* enum qdelta_rule */
  int32_t l2norm;    /* divide q and k by sqrt(sum of squares + 1e-6) first */
  int32_t head_map;  /* enum qdelta_head_map */

  /* If negative, raw.a gives KDA's bounded gate: g = lower_bound sigmoid(exp(a_log) (a + dt_bias))
   */
  double lower_bound;
} qdelta_inputs;

typedef struct qdelta_states {
  size_t struct_size;
  qdelta_tensor initial; /* zeros if absent */
  qdelta_tensor final;   /* may be the very same tensor as `initial`, to update in place */

  /* [N], integers. `initial` and `final` are then pools of any size, and sequence n uses entry
   * slots[n]. A negative slot is padding: its output is zero, and no state is read or written. */
  qdelta_tensor slots;

  /* [N, M, Hv, K, V], or V first. Entry [n, m] gets the state of sequence n after
   * (m + 1) * snapshot_every tokens. Entries past the end of a sequence are left alone. */
  qdelta_tensor snapshots;
  int64_t snapshot_every; /* 0 means 1 */
  int32_t layout;         /* enum qdelta_state_layout */
  int32_t reserved;       /* 0 */

  /* [N], integers. Sequence n starts from this entry of `initial`, a pool of any size, or from zero
   * if it is negative. Sequences may share an entry, unless one of them writes it. */
  qdelta_tensor initial_slots;

  /* [N, M], integers, with `slots` and in place of `snapshots`. Snapshot m of sequence n goes to
   * this entry of `final`, or nowhere if it is negative. */
  qdelta_tensor snapshot_slots;

  /* [N], integers. The final state of sequence n is that after its first commit[n] tokens, and is
   * not written at all for 0. Outputs and snapshots still cover every token. */
  qdelta_tensor commit;

  int64_t padding_slot; /* a slot that counts as negative. 0 means none, unless the next is set */
  int64_t has_padding_slot; /* take even a padding slot of 0 as it is, as for vLLM */
} qdelta_states;

/* A thread pool of the caller's. It calls body(argument, i) once for each i below `count`, on any
 * threads and in any order, and returns when all have. A body waits only for others that have
 * started, so one thread can run them all. */
typedef void (*qdelta_parallel_for)(void* pool, int32_t count,
                                    void (*body)(void* argument, int32_t i), void* argument);

/* How to compute. No option changes the result by more than rounding. */
typedef struct qdelta_options {
  size_t struct_size;
  int64_t chunk;     /* tokens per chunk */
  int32_t method;    /* enum qdelta_method */
  int32_t precision; /* enum qdelta_precision */

  /* Scratch memory on the executor's device, in place of its own, so that the call allocates
   * nothing. It has the size that qdelta_explain gives, and QDELTA_WORKSPACE_ALIGNMENT. */
  void* workspace;
  int64_t workspace_bytes;

  /* The caller's threads, in place of a CPU executor's own. With `parallel_for`, the call runs on
   * that pool of `thread_count` threads. Without it, the call does the share of thread
   * `thread_index` of `thread_count`, and is complete when each of them has made it. Those calls
   * have the same arguments and the same workspace, and may share one executor. */
  qdelta_parallel_for parallel_for;
  void* pool; /* passed to parallel_for */
  int32_t thread_count;
  int32_t thread_index;

  /* If set, a sequence's results are the same bits whatever else is in the batch, and wherever a
   * prompt is cut at a multiple of the chunk. */
  int64_t batch_invariant;
} qdelta_options;

/* An executor's choice for one call. The texts are never NULL, and last as long as the library. */
typedef struct qdelta_kernel_choice {
  size_t struct_size;
  const char* kernel;      /* a short name, such as "chunked" */
  const char* reason;      /* why this kernel was chosen */
  const char* obstacle;    /* what keeps the call off a faster kernel, or "" */
  int64_t workspace_bytes; /* the scratch memory that the call needs, for all its threads */
  int32_t method;          /* enum qdelta_method; AUTO if it differs between the sequences */
  int32_t reserved;
} qdelta_kernel_choice;

/* The gradients of a loss, each shaped like the tensor of the same name. */
typedef struct qdelta_gradients {
  size_t struct_size;
  /* Read. An absent one is zero. */
  qdelta_tensor out, final_state;
  /* Overwritten. An absent one is not wanted. */
  qdelta_tensor q, k, v, log_decay, beta, lambda, x, initial_state;
} qdelta_gradients;

/* Something that computes, with its scratch memory. One thread may use it at a time. */
typedef struct qdelta_executor qdelta_executor;

/* On the best instruction set of this processor. 0 threads means all. */
QDELTA_API qdelta_status qdelta_create_cpu(int32_t threads, qdelta_executor** executor);

/* The textbook equations in double, on one thread: slow, and there to judge other kernels. */
QDELTA_API qdelta_status qdelta_create_reference(qdelta_executor** executor);

/* On the GPU with this ordinal. Calls queue their work on `stream`, a cudaStream_t, and return
 * without waiting for it. */
QDELTA_API qdelta_status qdelta_create_cuda(int32_t device, void* stream,
                                            qdelta_executor** executor);

/* NULL is allowed. */
QDELTA_API void qdelta_destroy(qdelta_executor* executor);

/* Runs every token of `inputs`, and writes `out`, [B, T, max(Hq, Hv), V], and the final states.
 * `states` and `options` may be NULL. */
QDELTA_API qdelta_status qdelta_forward(qdelta_executor* executor, const qdelta_inputs* inputs,
                                        const qdelta_states* states, const qdelta_tensor* out,
                                        const qdelta_options* options);

/* Needs nothing saved from the forward call: only its inputs, and its initial state and layout.
 * Of `states` it takes nothing else, and it takes no raw gates. `states` and `options` may be NULL.
 */
QDELTA_API qdelta_status qdelta_backward(qdelta_executor* executor, const qdelta_inputs* inputs,
                                         const qdelta_states* states,
                                         const qdelta_gradients* gradients,
                                         const qdelta_options* options);

/* What qdelta_forward would do with these arguments. Only `choice` is written. */
QDELTA_API qdelta_status qdelta_explain(qdelta_executor* executor, const qdelta_inputs* inputs,
                                        const qdelta_states* states, const qdelta_tensor* out,
                                        const qdelta_options* options,
                                        qdelta_kernel_choice* choice);

/* What qdelta_backward would do with these arguments. */
QDELTA_API qdelta_status qdelta_explain_backward(
    qdelta_executor* executor, const qdelta_inputs* inputs, const qdelta_states* states,
    const qdelta_gradients* gradients, const qdelta_options* options, qdelta_kernel_choice* choice);

/* The cause of the last failure on this thread, or "". Valid until the thread's next failure. */
QDELTA_API const char* qdelta_last_error(void);

/* Such as "invalid argument". */
QDELTA_API const char* qdelta_status_name(int32_t status);

/* Such as "avx2", "cuda" or "reference". Valid as long as the executor is. */
QDELTA_API const char* qdelta_instruction_set(const qdelta_executor* executor);

/* How many threads of its own a call may use on the host: 1 in a build without OpenMP. */
QDELTA_API int32_t qdelta_threads(const qdelta_executor* executor);

/* Such as "0.1.0". */
QDELTA_API const char* qdelta_version(void);

#ifdef __cplusplus
}
#endif

#endif /* QDELTA_H */
