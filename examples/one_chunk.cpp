// Three tokens of Q-Delta as one chunk, with every matrix printed. A token is a row.
#include <qdelta/reference/chunk.hpp>
#include <qdelta/reference/paper.hpp>

#include "lesson.hpp"

namespace ref = qdelta::reference;
using Matrix = ref::Matrix<double>;
using lesson::show;

int main() {
  ref::Head<double> head;
  head.q = Matrix{{0, 1}, {1, 0}, {1, 0}};
  head.k = Matrix{{1, 0}, {0, 1}, {1, 0}};
  head.v = Matrix{{3}, {1}, {2}};
  head.x = head.k + 0.5 * head.q;  // λ = ½
  head.alpha = Matrix{{1, 1}, {0.5, 0.5}, {0.5, 0.5}};
  head.beta = Matrix::Constant(3, 1, 0.5);
  const Matrix entering{{1}, {2}};

  std::puts("The inputs, with beta = 0.5 and alpha = 1, 0.5, 0.5");
  show("Q", head.q);
  show("K", head.k);
  show("X", head.x);
  show("V", head.v);
  show("S in", entering);

  std::puts("\nWhat does not depend on the state");
  const ref::Chunk<double> chunk = ref::chunk_matrices(head);
  show("A", chunk.a);
  show("P", chunk.p);
  show("X bar", chunk.x_bar);
  show("Q bar", chunk.q_bar);
  show("K hat", chunk.k_hat);

  std::puts("\n(I + A) Z = beta (V - X bar S), then O = Q bar S + P Z and S = gamma S + K hat' Z");
  const Matrix z = ref::chunk_writes(head, chunk, entering);
  Matrix state = entering;
  const Matrix out = ref::chunk_step(head, chunk, state);
  show("Z", z);
  show("O", out);
  show("S out", state);

  std::puts("\nThe paper's way to the same Z = U - gamma W S");
  const ref::PaperChunk<double> paper = ref::paper_chunk(head, entering);
  show("gamma", paper.gamma);
  show("H", paper.h);
  show("X K'", paper.gram);
  show("W", paper.w);
  show("U", paper.u);

  // Every number here is a short binary fraction, so nothing is rounded.
  Matrix by_tokens = entering;
  lesson::claim(ref::recurrent(head, by_tokens) == out && by_tokens == state,
                "three single steps give exactly the same");
  lesson::claim(paper.z == z && paper.out == out && paper.state == state,
                "and so does the paper's form");
}
