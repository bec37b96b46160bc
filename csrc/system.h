// Threads, pages and tile registers.
#pragma once

#include "table.h"

namespace embpack {

// Borrows the OpenMP runtime that an already loaded library uses, and says whether it has one.
// A second pool that spins on the same cores would slow both. Without one, all runs serially.
bool borrow_thread_pool(const char* library);

// Runs task(context, 0) to task(context, count - 1). True if every one returned true.
bool run_tasks(i64 count, int threads, bool (*task)(const void*, i64), const void* context);

// Asks for huge pages under a large array that has not been touched yet. They spare a table most
// of its TLB misses, and an output most of its page faults.
void prefer_huge_pages(void* data, i64 bytes);

// Asks Linux, once, to save this process's AMX registers. Using them without that is fatal.
bool may_use_tiles();

}  // namespace embpack
