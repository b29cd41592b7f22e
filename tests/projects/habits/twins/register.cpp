#include <cstdlib>

// Like two libraries that define one torch op, these two can't share a process.
static const int registered = [] {
  if (std::getenv("PKG_REGISTERED")) std::abort();
  return setenv("PKG_REGISTERED", "1", 1);
}();
