// The Python module. Tensors arrive as DLPack capsules, so one build serves every torch release.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <stdexcept>
#include <vector>

#include "calls.h"
#include "system.h"

namespace nb = nanobind;
using namespace embpack;

namespace {

Type type_of(nb::dlpack::dtype dtype, bool is_mask) {
  using Code = nb::dlpack::dtype_code;
  const auto is = [dtype](Code code, int bits) {
    return dtype.code == static_cast<u8>(code) && dtype.bits == bits && dtype.lanes == 1;
  };
  if (is(Code::UInt, 8) || (is_mask && is(Code::Bool, 8))) return Type::u8;
  if (is(Code::Int, 64)) return Type::i64;
  if (is(Code::Int, 32)) return Type::i32;
  if (is(Code::Float, 32)) return Type::f32;
  if (is(Code::Float, 16)) return Type::f16;
  if (is(Code::Bfloat, 16)) return Type::bf16;
  refuse("unsupported tensor type");
}

// Borrows the tensor. The capsule is not consumed, and keeps it alive until the call returns.
Array array_of(nb::handle capsule, bool is_mask = false) {
  if (capsule.is_none()) return {};
  const auto* tensor = static_cast<nb::dlpack::dltensor*>(PyCapsule_GetPointer(capsule.ptr(), "dltensor"));
  if (!tensor) throw nb::python_error();
  require(tensor->device.device_type == nb::device::cpu::value, "tensors must be on the CPU");
  i64 size = 1;
  bool contiguous = true;
  for (int axis = tensor->ndim - 1; axis >= 0; --axis) {
    contiguous &= tensor->shape[axis] == 1 || !tensor->strides || tensor->strides[axis] == size;
    require(!__builtin_mul_overflow(size, tensor->shape[axis], &size), "the tensor is too large");
  }
  require(size == 0 || (contiguous && tensor->data), "tensors must be contiguous and hold data");
  return {static_cast<u8*>(tensor->data) + tensor->byte_offset, size, type_of(tensor->dtype, is_mask)};
}

Array mask_of(nb::handle capsule) { return array_of(capsule, true); }

template <class Call>
void run_unlocked(const Call& call) {
  nb::gil_scoped_release unlocked;
  run(call);
}

using Capsule = nb::handle;

void lookup(const Format& format, Capsule data, Capsule ids, Capsule row_map, Capsule out, int threads) {
  const Table table(format, array_of(data));
  run_unlocked(LookupCall{table, array_of(ids), array_of(row_map), array_of(out), threads});
}

void bags(const std::vector<const Format*>& formats, nb::tuple datas, const std::vector<Mode>& modes,
          Capsule ids, Capsule offsets, Capsule weights, i64 padding, bool include_last_offset,
          Capsule row_map, Capsule out, int threads) {
  require(formats.size() == datas.size() && formats.size() == modes.size(),
          "each feature needs a format, a table and a mode");
  std::vector<Table> tables;
  std::vector<Feature> features;
  tables.reserve(formats.size());
  for (size_t f = 0; f < formats.size(); ++f) {
    require(formats[f], "each feature needs a format");
    features.push_back({&tables.emplace_back(*formats[f], array_of(datas[f])), modes[f]});
  }
  run_unlocked(BagCall{features.data(), i64(features.size()), array_of(ids), array_of(offsets),
                       array_of(weights), array_of(row_map), array_of(out), padding,
                       include_last_offset, threads});
}

// How a table multiplies its input: see LinearCall.
struct Product {
  Format format;
  bool narrow;
  int rescored;
};

// The results lie in `out` one table after the other. False if decoding rows for a float product
// would be faster, and nothing was done.
bool linear(const std::vector<const Product*>& products, nb::tuple datas, Capsule x, Capsule bias, Capsule out,
            int threads) {
  require(products.size() == datas.size(), "each product needs a table");
  const Array input = array_of(x), biases = array_of(bias);
  Array left = array_of(out);
  require(is_float(left.type), "the output has the wrong type or size");
  std::vector<Table> tables;
  std::vector<LinearCall> calls;
  tables.reserve(products.size()), calls.reserve(products.size());
  for (const Product* product : products) {
    require(product, "each table needs a product");
    const i64 tokens = input.size / product->format.width;
    if (std::max<i64>(tokens, 1) > linear_token_limit(product->format)) return false;
    const Table& table = tables.emplace_back(product->format, array_of(datas[tables.size()]));
    Array own = left;
    require(!__builtin_mul_overflow(tokens, table.rows, &own.size) && own.size <= left.size,
            "the output has the wrong type or size");
    left.data += own.size * size_of(own.type), left.size -= own.size;
    calls.push_back({table, input, biases, own, threads, product->narrow, product->rescored});
  }
  require(left.size == 0, "the output has the wrong type or size");
  nb::gil_scoped_release unlocked;
  run(calls.data(), calls.size());
  return true;
}

void scan(const Format& format, Capsule data, i64 rows, Capsule x, Metric metric, Capsule lengths, Capsule mask,
          Capsule scores, Capsule ids, Capsule interleaved, bool narrow, int parts) {
  run_unlocked(ScanCall{format, array_of(data), rows, array_of(x), metric, array_of(lengths), mask_of(mask),
                        array_of(scores), array_of(ids), array_of(interleaved), narrow, parts});
}

void attend(Capsule queries, Capsule keys, Capsule values, Capsule mask, Capsule out, i64 group, i64 places,
            i64 width, float scale, int threads) {
  run_unlocked(AttendCall{array_of(queries), array_of(keys), array_of(values), mask_of(mask), array_of(out), group,
                          places, width, scale, threads});
}

void encode(const Format& format, Capsule weight, Capsule out, Capsule peaks, bool search,
            bool signed_scales, int threads) {
  require(!format.adaptive, "only packed rows can be encoded");
  run_unlocked(EncodeCall{format.layouts[0], array_of(weight), array_of(out), array_of(peaks), search,
                          signed_scales, threads});
}

void round_with_feedback(int bits, int width, bool trellis, Capsule values, Capsule codes, Capsule lower,
                         Capsule costs, Capsule levels, Capsule scales, Capsule offsets, Capsule best,
                         Capsule codebook, int vector, bool even_signs, int threads) {
  run_unlocked(FeedbackCall{Layout(bits, width, Grid::centered, Type::f32, width, trellis), array_of(values),
                            array_of(codes), array_of(lower), array_of(costs), threads, array_of(levels),
                            array_of(scales), array_of(offsets), array_of(best), array_of(codebook), vector,
                            even_signs});
}

void raise_as_ours(const std::exception_ptr& thrown, void*) {
  const auto raise = [](const char* type, const std::exception& error) {
    PyErr_SetString(nb::module_::import_("embpack.errors").attr(type).ptr(), error.what());
  };
  try {
    std::rethrow_exception(thrown);
  } catch (const std::invalid_argument& error) {
    raise("InputError", error);
  } catch (const std::out_of_range& error) {
    raise("OutOfRangeError", error);
  }
}

}  // namespace

NB_MODULE(_core, module) {
  nb::register_exception_translator(raise_as_ours);
  nb::enum_<Type>(module, "ScaleType")
      .value("float16", Type::f16).value("bfloat16", Type::bf16).value("float32", Type::f32);
  nb::enum_<Grid>(module, "Grid")
      .value("offset", Grid::offset).value("zero_point", Grid::zero_point)
      .value("symmetric", Grid::symmetric).value("centered", Grid::centered);
  nb::enum_<Mode>(module, "Mode").value("sum", Mode::sum).value("mean", Mode::mean).value("max", Mode::max);
  nb::enum_<Metric>(module, "Metric").value("dot", Metric::dot).value("cosine", Metric::cosine).value("l2", Metric::l2);
  nb::class_<Format>(module, "Format")
      .def_static("packed", [](int bits, int group, Grid grid, Type scale_type, int width) {
        return Format(Layout(bits, group, grid, scale_type, width));
      })
      .def_static("adaptive", [](int width, std::array<i64, kTiers> counts, Type scale_type, bool trellis,
                                 bool lean, bool has_mean) {
        i64 tier_rows[kTiers];
        std::copy(counts.begin(), counts.end(), tier_rows);
        return Format(width, tier_rows, scale_type, trellis, lean, has_mean);
      })
      .def("unpacked", &Format::unpacked);
  nb::class_<Product>(module, "Product").def(nb::init<Format, bool, int>());

  const auto given = nb::arg();
  const auto optional = nb::arg().none();
  module.def("lookup", lookup, given, given, given, optional, given, given);
  module.def("bags", bags, given, given, given, given, given, optional, given, given, optional, given, given);
  module.def("linear", linear, given, given, given, optional, given, given);
  module.def("scan", scan, given, given, given, given, given, optional, optional, given, given, optional, given, given);
  module.def("interleave", [](const Format& format, Capsule data, Capsule out) {
    return interleave(Table(format, array_of(data)), array_of(out));
  }, given, given, optional);
  module.def("unpack", [](const Format& format, Capsule data, Capsule out, int threads) {
    unpack(format, array_of(data), array_of(out), threads);
  });
  module.def("attend", attend);
  module.attr("HEAD_MULTIPLE") = kHeadMultiple;
  module.attr("MOST_PRODUCTS") = kMostProducts;
  module.def("linear_token_limit", linear_token_limit);
  module.def("encode", encode);
  module.def("round_with_feedback", round_with_feedback, given, given, given, given, given, optional, optional,
             optional, optional, optional, optional, optional, given, given, given);
  module.def("peaks", [](Capsule weight, Capsule out, int threads) {
    run_unlocked(PeaksCall{array_of(weight), array_of(out), threads});
  });
  module.def("read_only", [](const Format& format, Capsule data, Capsule ids, int threads) {
    read_only(Table(format, array_of(data)), array_of(data), array_of(ids), threads);
  }, given, given, optional, given);

  module.def("prefer_huge_pages", [](Capsule capsule) {
    const Array bytes = array_of(capsule);
    prefer_huge_pages(bytes.data, bytes.size);
  });
  module.def("borrow_thread_pool", borrow_thread_pool);
  module.def("select", select_kernels);
  module.def("selected", [] { return selected_kernels().name; });
  module.def("available", [] {
    nb::list names;
    for (auto kernels = available_kernels(); *kernels; ++kernels) names.append((*kernels)->name);
    return names;
  });
}
