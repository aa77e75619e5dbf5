// Preloaded, this makes the simulated GPU keep its stream from Rankwise's kernels, as TensorFlow's
// built-in GPU device does. The core finds TF_GetStream with dlsym; linked callers are unaffected.
#include <dlfcn.h>

#include <cstring>

extern "C" void* dlsym(void* library, const char* name) {
  if (std::strcmp(name, "TF_GetStream") == 0)
    return reinterpret_cast<void*>(+[](void*, void*) -> void* { return nullptr; });
  static const auto real = reinterpret_cast<void* (*)(void*, const char*)>(
      dlvsym(RTLD_NEXT, "dlsym", "GLIBC_2.34") ?: dlvsym(RTLD_NEXT, "dlsym", "GLIBC_2.2.5"));
  return real(library, name);
}
