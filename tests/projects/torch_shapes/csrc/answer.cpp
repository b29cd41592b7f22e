#include <torch/csrc/stable/library.h>

int64_t answer();

STABLE_TORCH_LIBRARY_FRAGMENT(pair, m) {
  m.def("answer() -> int");
  m.impl("answer", TORCH_BOX(&answer));
}
