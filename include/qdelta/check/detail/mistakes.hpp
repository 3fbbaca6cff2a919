// The mistakes that the checker can name, and what it says of each.
#pragma once

#include "qdelta/core/problem.hpp"

namespace qdelta::detail::checker {

struct Mistake {
  const char* name;
  const char* explanation;
  const char* remedy;
};

inline constexpr Mistake
    // Conventions.
    kWrongHeadMap{
        "wrong-head-map", "it pairs grouped heads by the other mapping",
        "interleaved heads use h / group, and tiled ones h mod the number of shared heads"},
    kTransposedState{"transposed-state", "it takes the state in the other layout",
                     "kv is [N, Hv, K, V] and vk is [N, Hv, V, K], for both states"},
    kTransposedInitial{"transposed-state", "it reads the initial state in the other layout",
                       "read the initial state in the layout of the final one"},
    kTransposedFinal{"transposed-state", "it writes the final state in the other layout",
                     "write the final state in the layout of the initial one"},
    kWrongScale{"wrong-scale", "it multiplies the output by another scale",
                "multiply the output by the scale once; the default is K^-1/2"},
    kMissingL2norm{"missing-l2norm", "it does not normalise q and k",
                   "divide q and k by sqrt(sum of squares + 1e-6) before x is formed"},
    kUnexpectedL2norm{"unexpected-l2norm", "it normalises q and k, which the case does not ask for",
                      "turn the normalisation off"},
    kLinearGate{"linear-gate", "it takes g as the decay itself, where the case means its logarithm",
                "store g = log(alpha), and decay by exp(g)"},

    // Inputs.
    kLambdaIgnored{"lambda-ignored", "it predicts with k alone, as Gated DeltaNet does",
                   "predict with x = k + lambda q"},
    kScaleInsideX{"scale-inside-x", "it scales q first, so that x = k + lambda scale q",
                  "form x from the unscaled q, and scale only the output"},
    kLambdaSign{"lambda-sign", "it predicts with k - lambda q", "predict with x = k + lambda q"},
    kXIgnored{"x-ignored", "it predicts with k, and not with the x that is given",
              "use x in z = beta (v - S'x)"},
    kXNormalised{"x-normalised", "it normalises x", "normalise only q and k, before x is formed"},
    kWriteAlongX{"write-along-x", "it writes along x, as a gradient step on |v - S'x|^2 would",
                 "predict along x, but write along k"},
    kMissingErase{"missing-erase", "it writes beta v without taking off the prediction",
                  "write z = beta (v - S'x)"},
    kBetaIgnored{"beta-ignored", "it writes with beta = 1", "multiply the error by beta"},
    kBetaOnValueOnly{"beta-on-value-only", "it writes beta v - S'x",
                     "beta multiplies the prediction too: z = beta (v - S'x)"},
    kDecayIgnored{"decay-ignored", "it never decays the state",
                  "multiply the state by exp(g) before each write"},
    kGateBase{"gate-base-2", "it decays by 2^g", "multiply g by log2(e) before calling exp2"},
    kGateSign{"gate-sign", "it decays by exp(-g)",
              "g is the logarithm of the decay, and at most 0"},
    kDecayTwice{"decay-twice", "it decays by exp(2g)", "decay the state once for each token"},
    kBetaTwice{"beta-twice", "it writes with the square of beta", "multiply by beta once"},
    kBetaOnPredictionOnly{"beta-on-prediction-only", "it writes v - beta S'x",
                          "beta multiplies the value too: z = beta (v - S'x)"},
    kBetaClamped{"beta-clamped", "it limits beta to 1", "let beta reach 2"},
    kGateFloor{"gate-floor", "it raises g to a floor of -5, -10 or -20",
               "clamp g only where exp underflows"},
    kShiftedBeta{"shifted-beta", "each token writes with the beta of the one before it",
                 "index beta by the token's own position"},
    kWrongQuery{"wrong-query", "its output reads the state with x or k, and not with q",
                "o = scale S'q"},
    kStaleFinal{"final-state-stale", "its final state lacks the last token or the last chunk",
                "store the state after the last update"},
    kShiftedGate{"shifted-gate", "each token decays by the gate of the one before it",
                 "the running sum of g includes the token's own"},
    kInitialStateIgnored{"initial-state-ignored", "it starts from a zero state",
                         "load the initial state before the first token"},
    kFirstStateReused{"first-state-reused", "every sequence starts from the first one's state",
                      "index the initial states by sequence"},
    kStateLeak{"state-leak", "each sequence starts from the state that the one before it left",
               "start afresh at each bound in cu_seqlens, and let no chunk span one"},

    // The order of a step.
    kDecayAfterWrite{"decay-after-write", "it writes first and decays afterwards",
                     "decay the state, then predict, write and read"},
    kUndecayedPrediction{"undecayed-prediction", "it predicts from the state before its decay",
                         "decay first: z = beta (v - (alpha S)'x)"},
    kReadBeforeWrite{"read-before-write", "a token's output lacks that token's own write",
                     "read after the write; in a chunk, keep the diagonal of Q K'"},

    // Chunks.
    kTransposedGram{"transposed-gram",
                    "its chunk system has K X' for X K', as Appendix D.2 of the Q-Delta paper "
                    "misprints it and the authors' kernel computes it",
                    "use A[i][j] = beta[i] x[i].k[j]; to reproduce a model trained with the "
                    "misprint, use the variant transposed-gram"},
    kMissingOutputRatios{"missing-decay-ratios",
                         "its output lacks the decay between tokens of a chunk, as Eq. 26 of the "
                         "Q-Delta paper misprints it",
                         "multiply q[i].k[j] by exp(G[i] - G[j]), for the running sum G of g"},
    kMissingRatios{"missing-decay-ratios", "its writes lack the decay between tokens of a chunk",
                   "multiply x[i].k[j] and q[i].k[j] by exp(G[i] - G[j]), and k[j] in the state's "
                   "update by exp(G[last] - G[j]), for the running sum G of g"},
    kTransposedRead{"transposed-state",
                    "its output reads the transpose of the state that enters a chunk, as Eq. 26 of "
                    "the Q-Delta paper misprints it",
                    "with tokens as rows, multiply Q by the K x V state"},
    kMissingSolve{"missing-solve", "tokens of a chunk do not see each other's writes when erasing",
                  "solve (I + A) Z = beta (V - X S) by forward substitution"},
    kSolveSign{"solve-sign", "it solves with I - A", "solve (I + A) Z = beta (V - X S)"},
    kStateNotCarried{"state-not-carried", "every chunk but the first starts from a zero state",
                     "pass the state from each chunk to the next"},
    kTailDropped{"tail-dropped", "it leaves out the tokens after the last whole chunk",
                 "run the partial last chunk too, padded with k = 0 and g = 0 if need be"},
    kTailPadding{"tail-padding",
                 "it pads a partial last chunk with its last token, or that one's g",
                 "pad with k = 0 and g = 0, so that the padding neither writes nor decays"},
    kRatioEpsilon{"decay-ratio-epsilon", "it divides by exp(G[j]) plus a small number",
                  "never divide by a decay: take exp(G[i] - G[j]) for j <= i"},

    // Rounding.
    kStateInBf16{"state-in-bf16", "it rounds the running state to bf16",
                 "keep the state in f32, and round only copies of it"},
    kStateInF16{"state-in-f16", "it rounds the running state to f16",
                "keep the state in f32, and round only copies of it"},
    kBetaInBf16{"beta-in-bf16", "it rounds beta to bf16", "keep beta in f32"},
    kGateInBf16{"gate-in-bf16", "it rounds g, or the decay exp(g), to bf16",
                "keep g, its sums and their exponentials in f32"},
    kGateSumInBf16{"gate-sum-in-bf16", "it rounds the running sum of g to bf16",
                   "keep the sum in f32 or better"},
    kGateSumInF32{"gate-sum-in-f32", "it sums g in f32, where one huge gate swamps the later ones",
                  "clamp g where exp underflows, and sum it in double"},

    // Gradients.
    kFinalGradientIgnored{"final-gradient-ignored", "its backward pass starts from a zero gradient",
                          "start the state's gradient from grad_final_state"},
    kLambdaPathMissing{"lambda-path-missing", "grad_q lacks what reaches q through x",
                       "add lambda dx to dq"},
    kL2normGradientMissing{"l2norm-gradient-missing",
                           "grad_q and grad_k are those of the normalised vectors",
                           "take them back through the normalisation"},
    kLinearGateGradient{"linear-gate-gradient", "grad_g is the gradient of alpha",
                        "multiply it by alpha = exp(g)"},
    kGradientScale{"gradient-scale", "the wrong gradients are the right ones times a constant",
                   "look for a scale that is missing or applied twice"},

    // What no candidate has to be evaluated for.
    kNonFinite{"non-finite", "it gives NaN or infinity where the recurrence is finite",
               "never divide by a decay: clamp g, exponentiate only differences that are not "
               "positive, mask by selection and not by multiplying, and solve the gated system"},
    kException{"exception", "it throws on a valid case",
               "mend it, or take what it cannot do out of what it is said to support"},
    kWrongShape{"wrong-shape", "its results do not have the shapes or types of the case",
                "return o as [B, T, max(Hq, Hv), V], and the final state in the case's layout"},
    kWrongStage{"wrong-stage", "a stage differs, and those given before it do not",
                "look at how that term is computed, from the first bad token"},
    kUnknown{"unknown", "no known mistake explains the difference",
             "start from the first bad token: all before it is right"};

/// The ways to read one gate from the wrong place.
struct GateMistakes {
  Gate Problem::*gate;
  Mistake heads_first, not_advanced;
};

inline constexpr GateMistakes kGateMistakes[] = {
    {&Problem::log_decay,
     {"gate-heads-first", "it reads g as [B, H, T]", "g is [B, T, H]"},
     {"gate-not-advanced", "every chunk takes the g of the first", "advance g with the chunk"}},
    {&Problem::beta,
     {"beta-heads-first", "it reads beta as [B, H, T]", "beta is [B, T, H]"},
     {"beta-not-advanced", "every chunk takes the beta of the first",
      "advance beta with the chunk"}},
    {&Problem::lambda,
     {"lambda-heads-first", "it reads lambda as [B, H, T]", "lambda is [B, T, H]"},
     {"lambda-not-advanced", "every chunk takes the lambda of the first",
      "advance lambda with the chunk"}}};

}  // namespace qdelta::detail::checker
