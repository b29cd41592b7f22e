extern "C" int from_a() { return 1; }
extern "C" const char* greeting_by_nvcc() { return GREETING; }
