/* The binary interface, as strict C99 sees it. A change that fails here breaks built programs. */
#include <qdelta.h>

#define JOIN(a, b) a##b
#define NAME_FOR(line) JOIN(pinned_at_line_, line)
#define PIN(fact) typedef char NAME_FOR(__LINE__)[(fact) ? 1 : -1]
#define AT(type, field, offset) (offsetof(qdelta_##type, field) == (offset))
#define NTH(type, field, index) AT(type, field, 8 + 104 * (index))

PIN(sizeof(qdelta_tensor) == 104 && AT(tensor, dtype, 8) && AT(tensor, rank, 12));
PIN(AT(tensor, shape, 16) && AT(tensor, strides, 56) && AT(tensor, strided, 96));

PIN(NTH(inputs, q, 0) && NTH(inputs, k, 1) && NTH(inputs, v, 2) && NTH(inputs, log_decay, 3));
PIN(NTH(inputs, beta, 4) && NTH(inputs, lambda, 5) && NTH(inputs, x, 6));
PIN(NTH(inputs, cu_seqlens, 7) && NTH(inputs, raw.decay, 8) && NTH(inputs, raw.a, 9));
PIN(NTH(inputs, raw.a_log, 10) && NTH(inputs, raw.dt_bias, 11) && NTH(inputs, raw.beta_logit, 12));
PIN(NTH(inputs, raw.lambda_logit, 13) && AT(inputs, raw.beta_max, 1464) && AT(inputs, scale, 1472));
PIN(AT(inputs, has_scale, 1480) && AT(inputs, rule, 1484) && AT(inputs, l2norm, 1488));
PIN(AT(inputs, head_map, 1492) && AT(inputs, lower_bound, 1496) && sizeof(qdelta_inputs) == 1504);

PIN(NTH(states, initial, 0) && NTH(states, final, 1) && NTH(states, slots, 2));
PIN(NTH(states, snapshots, 3) && AT(states, snapshot_every, 424) && AT(states, layout, 432));
PIN(AT(states, initial_slots, 440) && AT(states, snapshot_slots, 544) && AT(states, commit, 648));
PIN(AT(states, padding_slot, 752) && AT(states, has_padding_slot, 760));
PIN(sizeof(qdelta_states) == 768);

PIN(AT(options, chunk, 8) && AT(options, method, 16) && AT(options, precision, 20));
PIN(AT(options, workspace, 24) && AT(options, workspace_bytes, 32) &&
    AT(options, parallel_for, 40));
PIN(AT(options, pool, 48) && AT(options, thread_count, 56) && AT(options, thread_index, 60));
PIN(AT(options, batch_invariant, 64) && sizeof(qdelta_options) == 72);

PIN(AT(kernel_choice, kernel, 8) && AT(kernel_choice, reason, 16));
PIN(AT(kernel_choice, obstacle, 24) && AT(kernel_choice, workspace_bytes, 32));
PIN(AT(kernel_choice, method, 40) && sizeof(qdelta_kernel_choice) == 48);

PIN(NTH(gradients, out, 0) && NTH(gradients, final_state, 1) && NTH(gradients, q, 2));
PIN(NTH(gradients, k, 3) && NTH(gradients, v, 4) && NTH(gradients, log_decay, 5));
PIN(NTH(gradients, beta, 6) && NTH(gradients, lambda, 7) && NTH(gradients, x, 8));
PIN(NTH(gradients, initial_state, 9) && sizeof(qdelta_gradients) == 1048);

PIN(QDELTA_OK == 0 && QDELTA_INVALID_ARGUMENT == 1 && QDELTA_OUT_OF_MEMORY == 2);
PIN(QDELTA_UNSUPPORTED == 3 && QDELTA_FAILED == 4);
PIN(QDELTA_F32 == 0 && QDELTA_F64 == 1 && QDELTA_F16 == 2 && QDELTA_BF16 == 3);
PIN(QDELTA_I32 == 4 && QDELTA_I64 == 5);
PIN(QDELTA_RULE_AUTO == 0 && QDELTA_RULE_LINEAR == 1 && QDELTA_RULE_DELTANET == 2);
PIN(QDELTA_RULE_GDN == 3 && QDELTA_RULE_QDELTA == 4);
PIN(QDELTA_HEADS_INTERLEAVED == 0 && QDELTA_HEADS_TILED == 1);
PIN(QDELTA_STATE_KV == 0 && QDELTA_STATE_VK == 1);
PIN(QDELTA_METHOD_AUTO == 0 && QDELTA_METHOD_RECURRENT == 1 && QDELTA_METHOD_CHUNKED == 2);
PIN(QDELTA_PRECISION_AUTO == 0 && QDELTA_PRECISION_F32 == 1 && QDELTA_PRECISION_F64 == 2);
PIN(QDELTA_PRECISION_BF16 == 3);
PIN(QDELTA_MAX_RANK == 5 && QDELTA_WORKSPACE_ALIGNMENT == 256);

#define TYPE(T, owner, field) \
  __builtin_types_compatible_p(T, __typeof__(((qdelta_##owner*)0)->field))

PIN(TYPE(void*, tensor, data) && TYPE(int32_t, tensor, dtype) && TYPE(int32_t, tensor, rank));
PIN(TYPE(int64_t, tensor, shape[0]) && TYPE(int64_t, tensor, strides[0]));
PIN(TYPE(int64_t, tensor, strided) && TYPE(size_t, inputs, struct_size));
PIN(TYPE(double, inputs, raw.beta_max) && TYPE(double, inputs, scale));
PIN(TYPE(int32_t, inputs, has_scale) && TYPE(int32_t, inputs, rule));
PIN(TYPE(int32_t, inputs, l2norm) && TYPE(int32_t, inputs, head_map));
PIN(TYPE(size_t, states, struct_size) && TYPE(int64_t, states, snapshot_every));
PIN(TYPE(int32_t, states, layout) && TYPE(size_t, gradients, struct_size));
PIN(TYPE(size_t, options, struct_size) && TYPE(int64_t, options, chunk));
PIN(TYPE(int32_t, options, method) && TYPE(int32_t, options, precision));
PIN(TYPE(double, inputs, lower_bound) && TYPE(int64_t, states, padding_slot));
PIN(TYPE(int64_t, options, workspace_bytes) && TYPE(int32_t, options, thread_count));
PIN(TYPE(void (*)(void*, int32_t, void (*)(void*, int32_t), void*), options, parallel_for));

/* A function can be declared again only with the same type. */
qdelta_status qdelta_create_cpu(int32_t, qdelta_executor**);
qdelta_status qdelta_create_reference(qdelta_executor**);
qdelta_status qdelta_create_cuda(int32_t, void*, qdelta_executor**);
void qdelta_destroy(qdelta_executor*);
qdelta_status qdelta_forward(qdelta_executor*, const qdelta_inputs*, const qdelta_states*,
                             const qdelta_tensor*, const qdelta_options*);
qdelta_status qdelta_backward(qdelta_executor*, const qdelta_inputs*, const qdelta_states*,
                              const qdelta_gradients*, const qdelta_options*);
qdelta_status qdelta_explain(qdelta_executor*, const qdelta_inputs*, const qdelta_states*,
                             const qdelta_tensor*, const qdelta_options*, qdelta_kernel_choice*);
qdelta_status qdelta_explain_backward(qdelta_executor*, const qdelta_inputs*, const qdelta_states*,
                                      const qdelta_gradients*, const qdelta_options*,
                                      qdelta_kernel_choice*);
const char* qdelta_last_error(void);
const char* qdelta_status_name(int32_t);
const char* qdelta_instruction_set(const qdelta_executor*);
int32_t qdelta_threads(const qdelta_executor*);
const char* qdelta_version(void);
