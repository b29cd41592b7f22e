// Reports how it was compiled. A macro that is not defined shows as its own name.
#define TEXT_OF(x) #x
#define TEXT(x) TEXT_OF(x)
#define FACT(x) #x "=" TEXT(x) "\n"

extern "C" const char* greeting() { return GREETING; }

extern "C" const char* facts() {
  return FACT(__cplusplus) FACT(TOOLBOX_BACKEND_CUDA) FACT(TOOLBOX_BACKEND_ROCM)
      FACT(TOOLBOX_BACKEND_CPU) FACT(TOOLBOX_CUDA_VERSION) FACT(TOOLBOX_ROCM_VERSION)
      FACT(TOOLBOX_ABI_VERSION) FACT(TOOLBOX_WITH_WGMMA) FACT(TOOLBOX_WITH_EXTRAS)
      FACT(TOOLBOX_HAS_SCALE) FACT(HAS_AMPERE) FACT(ONLY_ON_CPU);
}
