// What depends on the machine: its instruction sets, its threads and its pages.
#include "system.h"

#include <dlfcn.h>
#include <pthread.h>
#include <sys/mman.h>

#include <array>
#include <atomic>
#include <exception>

#include "calls.h"

#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace embpack {

extern const Kernels avx512vnni_kernels, avx512_kernels, avx2_kernels, neondot_kernels,
    neon_kernels, portable_kernels;

namespace {

std::array<const Kernels*, 5> detect() {
  std::array<const Kernels*, 5> found{};
  auto next = found.begin();
#if defined(__x86_64__)
  __builtin_cpu_init();
#define HAS(feature) __builtin_cpu_supports(feature)
  const bool avx2 = HAS("avx2") && HAS("fma");  // every such CPU has F16C too
  const bool avx512 = avx2 && HAS("avx512bw") && HAS("avx512dq") && HAS("avx512vl");
  if (avx512 && HAS("avx512vnni") && HAS("avx512vbmi")) *next++ = &avx512vnni_kernels;
  if (avx512) *next++ = &avx512_kernels;
  if (avx2) *next++ = &avx2_kernels;
#elif defined(__aarch64__)
#if defined(__linux__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) *next++ = &neondot_kernels;
#elif defined(__APPLE__)
  *next++ = &neondot_kernels;  // every ARM Mac has the dot-product instructions
#endif
  *next++ = &neon_kernels;
#endif
  *next = &portable_kernels;
  return found;
}

const auto available = detect();
std::atomic<const Kernels*> selected = available[0];

// The entry point behind `#pragma omp parallel`, which GNU's, LLVM's and Intel's runtimes export.
using ParallelRegion = void (*)(void (*body)(void*), void* data, unsigned threads, unsigned flags);
std::atomic<ParallelRegion> parallel_region = nullptr;

struct Work {
  i64 count;
  bool (*task)(const void*, i64);
  const void* context;
  std::atomic<i64> next = 0;
  std::atomic<bool> failed = false;
  std::exception_ptr error = nullptr;
};

void take_tasks(void* shared) {
  Work& work = *static_cast<Work*>(shared);
  try {
    for (i64 task; (task = work.next++) < work.count;)
      if (!work.task(work.context, task)) work.failed = true;
  } catch (...) {
    if (!work.failed.exchange(true)) work.error = std::current_exception();
  }
}

}  // namespace

const Kernels* const* available_kernels() { return available.data(); }
const Kernels& selected_kernels() { return *selected; }

void select_kernels(const char* name) {
  for (const Kernels* kernels : available)
    if (kernels && std::strcmp(kernels->name, name) == 0) return selected.store(kernels);
  refuse("this CPU lacks that instruction set");
}

bool borrow_thread_pool(const char* library) {
  void* handle = dlopen(library, RTLD_LAZY | RTLD_NOLOAD);
  if (handle) parallel_region = reinterpret_cast<ParallelRegion>(dlsym(handle, "GOMP_parallel"));
  // A forked child inherits the pool's state but not its threads, and would wait for them forever.
  pthread_atfork(nullptr, nullptr, [] { parallel_region = nullptr; });
  return parallel_region != nullptr;
}

bool run_tasks(i64 count, int threads, bool (*task)(const void*, i64), const void* context) {
  Work work{count, task, context};
  const ParallelRegion region = parallel_region;
  // Always the whole team: libgomp ends the threads that a smaller one leaves out.
  if (region && threads > 1 && count > 1)
    region(take_tasks, &work, threads, 0);
  else
    take_tasks(&work);
  if (work.error) std::rethrow_exception(work.error);
  return !work.failed;
}

void prefer_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] i64 bytes) {
#ifdef MADV_HUGEPAGE
  constexpr i64 page = 2 << 20;
  const i64 address = reinterpret_cast<std::intptr_t>(data), begin = round_up(address, page);
  if (bytes >= 2 * page)
    madvise(reinterpret_cast<void*>(begin), (address + bytes - begin) / page * page, MADV_HUGEPAGE);
#endif
}

}  // namespace embpack
