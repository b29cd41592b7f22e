static_assert(__cplusplus >= 202002L, "needs C++20");

extern "C" void launch(float*);
extern "C" void launch_twice(float* x) { launch(x), launch(x); }
