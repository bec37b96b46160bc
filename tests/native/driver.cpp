// The core without Python, so that a cross-compiled build can run under an emulator.
//
//   driver --list     prints the instruction sets that the CPU has
//   driver ISA        serves the calls on standard input, and writes each output to standard output
//
// A call is a sequence of int64 values and arrays; an array is its type, its size, then its bytes.
#include <cstdio>
#include <string>
#include <vector>

#include "calls.h"

using namespace embpack;

namespace {

std::vector<Buffer> buffers;

i64 number() {
  i64 value = -1;
  return std::fread(&value, 8, 1, stdin) ? value : -1;
}

i64 bytes_of(const Array& array) {
  constexpr int kSizes[] = {0, 1, 4, 8, 2, 2, 4};
  return array.size * kSizes[static_cast<int>(array.type)];
}

Array array() {
  Array read;
  read.type = static_cast<Type>(number());
  read.size = number();
  read.data = buffers.emplace_back(bytes_of(read)).as<u8>();
  require(std::fread(read.data, 1, bytes_of(read), stdin) == size_t(bytes_of(read)), "short input");
  return read;
}

Format format() {
  const bool adaptive = number();
  const int width = number();
  const Type scale_type = static_cast<Type>(number());
  if (adaptive) {
    i64 tier_rows[kTiers];
    for (i64& rows : tier_rows) rows = number();
    return Format{width, tier_rows, scale_type, number() != 0, number() != 0, number() != 0};
  }
  const int bits = number(), group = number();
  return Format(Layout(bits, group, static_cast<Grid>(number()), scale_type, width));
}

enum Operation { kLookup, kBag, kLinear, kEncode, kRoundWithFeedback };

// Braces evaluate their items in order, which is the order in which they arrive.
void serve(i64 operation) {
  const Format described = format();
  const Array out = array();
  if (operation == kEncode) {
    run(EncodeCall{described.layouts[0], array(), out, array(), number() != 0, true, 1});
  } else if (operation == kRoundWithFeedback) {
    run(FeedbackCall{described.layouts[number()], array(), out, array(), array(), 1});
  } else {
    const Table table(described, array());
    if (operation == kLookup) run(LookupCall{table, array(), {}, out, 1});
    if (operation == kLinear) {
      const LinearCall call{table, array(), array(), out, 1, number() != 0, int(number())};
      run(&call, 1);
    }
    if (operation == kBag) {
      const Feature feature{&table, static_cast<Mode>(number())};
      run(BagCall{&feature, 1, array(), array(), array(), {}, out, number(), false, 1});
    }
  }
  std::fwrite(out.data, 1, bytes_of(out), stdout);
  buffers.clear();
}

}  // namespace

int main(int count, char** arguments) {
  require(count == 2, "usage: driver --list | ISA");
  if (arguments[1] == std::string("--list")) {
    for (auto kernels = available_kernels(); *kernels; ++kernels) std::puts((*kernels)->name);
    return 0;
  }
  select_kernels(arguments[1]);
  for (i64 operation; (operation = number()) >= 0;) serve(operation);
}
