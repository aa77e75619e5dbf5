// Counts the messages and collectives that one thread starts, through MPI's profiling interface.
// It needs no header, so that one build stands in front of any MPI.
#include <dlfcn.h>

struct Counts {
  long messages, bytes, collectives;
};

static void* library = RTLD_DEFAULT;
static thread_local Counts* counts;

extern "C" void use_library(const char* path) { library = dlopen(path, RTLD_LAZY | RTLD_NOLOAD); }
extern "C" void count_into(Counts* given) { counts = given; }

// Each argument of an MPI function fits into a word, and none of these has more than 10.
#define WORDS(T) T a, T b, T c, T d, T e, T f, T g, T h, T i, T j
#define COUNT(name, change)                                                                \
  extern "C" int MPI_##name(WORDS(long)) {                                                 \
    if (counts) change;                                                                    \
    return reinterpret_cast<int (*)(WORDS(long))>(dlsym(library, "PMPI_" #name))(WORDS()); \
  }
// The core sends only bytes, and their number is the second argument.
#define MESSAGE(name) COUNT(name, (++counts->messages, counts->bytes += int(b)))
#define COLLECTIVE(name) COUNT(name, ++counts->collectives)

// clang-format off
MESSAGE(Isend) MESSAGE(Issend) MESSAGE(Send)
COLLECTIVE(Ibarrier) COLLECTIVE(Ibcast) COLLECTIVE(Iallreduce) COLLECTIVE(Iallgather)
COLLECTIVE(Iallgatherv) COLLECTIVE(Ialltoall) COLLECTIVE(Ialltoallv)
