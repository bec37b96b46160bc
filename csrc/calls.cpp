#include "calls.h"

#include <stdexcept>
#include <string>

#include "system.h"

namespace embpack {
namespace {

using std::to_string;

bool is_index(Type type) { return type == Type::i32 || type == Type::i64; }

void require_ids(Array ids, Array row_map) {
  require(is_index(ids.type), "ids must be int32 or int64");
  require(!row_map || is_index(row_map.type), "row_map must be int32 or int64");
}

void require_input(const Format& format, Array x) {
  require(linear_token_limit(format) > 0, "the group size must be a multiple of 8");
  require(is_float(x.type) && x.size % format.width == 0, "the input must be float rows of the table's width");
}

void prepare_output(Array out, i64 rows, i64 columns) {
  i64 size;
  require(is_float(out.type) && !__builtin_mul_overflow(rows, columns, &size) && out.size == size,
          "the output has the wrong type or size");
  prefer_huge_pages(out.data, size * size_of(out.type));
}

void check_range(const char* name, i64 value, i64 least, i64 rows) {
  if (value < least || value >= rows)
    throw std::out_of_range(name + (" " + to_string(value)) + " is out of range for a table of " +
                            to_string(rows) + " rows");
}

// The kernels only say that something was out of range; this names the first such id.
void check_ids(const Table& table, Array ids, i64 begin, i64 end, Array row_map) {
  for (i64 at = begin; at < end && at < ids.size; ++at) {
    const i64 id = ids.index(at);
    check_range("id", id, 0, row_map ? row_map.size : table.rows);
    if (row_map) check_range("row_map entry", row_map.index(id), -1, table.rows);
  }
}

void check_offsets(const BagCall& call) {
  const Array offsets = call.offsets;
  const i64 count = call.ids.size;
  auto fail = [&](i64 at, const std::string& rule) {
    throw std::invalid_argument("offsets[" + to_string(at) + "] is " +
                                to_string(offsets.index(at)) + ", but " + rule);
  };
  if (offsets.size && offsets.index(0) != 0) fail(0, "the first offset must be 0");
  for (i64 at = 1; at < offsets.size; ++at) {
    if (offsets.index(at) > count) fail(at, "there are only " + to_string(count) + " ids");
    if (offsets.index(at) < offsets.index(at - 1)) fail(at, "offsets must not decrease");
  }
  if (call.include_last_offset && offsets.index(offsets.size - 1) != count)
    fail(offsets.size - 1, "the last offset must be the number of ids, " + to_string(count));
}

// The chosen instruction set, or the next below it that interleaves. Null if there is none.
const Kernels* interleaving_kernels() {
  const Kernels* const* kernels = available_kernels();
  for (const Kernels* const chosen = &selected_kernels(); *kernels != chosen;) ++kernels;
  while (*kernels && !(*kernels)->interleave) ++kernels;
  return *kernels;
}

[[noreturn]] void refuse_row_map() { refuse("the table's row map is damaged"); }

}  // namespace

void refuse(const char* reason) { throw std::invalid_argument(reason); }

void run(const LookupCall& call) {
  require_ids(call.ids, call.row_map);
  prepare_output(call.out, call.ids.size, call.table.format.width);
  if (selected_kernels().lookup(call)) return;
  check_ids(call.table, call.ids, 0, call.ids.size, call.row_map);
  refuse_row_map();
}

void run(const BagCall& call) {
  require_ids(call.ids, call.row_map);
  require(is_index(call.offsets.type), "offsets must be int32 or int64");
  require(!call.weights || (call.weights.type == Type::f32 && call.weights.size == call.ids.size),
          "there must be one float32 weight for each id");
  const i64 bags = call.offsets.size - call.include_last_offset;
  require(call.feature_count > 0 && bags >= 0 && bags % call.feature_count == 0,
          "every feature must have the same number of bags");
  i64 columns = 0;
  for (i64 f = 0; f < call.feature_count; ++f) columns += call.features[f].table->format.width;
  prepare_output(call.out, call.batch(), columns);
  // The kernel checks each offset as it reads it, but for the two at the ends.
  if (call.offsets.size && (call.bound(0) != 0 || call.bound(bags) != call.ids.size))
    check_offsets(call);
  if (selected_kernels().bag(call)) return;
  check_offsets(call);
  for (i64 f = 0; f < call.feature_count; ++f)
    check_ids(*call.features[f].table, call.ids, call.bound(f * call.batch()),
              call.bound((f + 1) * call.batch()), call.row_map);
  refuse_row_map();
}

i64 linear_token_limit(const Format& format) {
  const Layout& layout = format.layouts[0];
  return layout.groups == 1 || layout.group % 8 == 0 ? selected_kernels().token_limit : 0;
}

void run(const LinearCall* calls, int count) {
  require(count > 0 && count <= kMostProducts, "unsupported number of tables");
  for (const LinearCall* call = calls; call < calls + count; ++call) {
    const Table& table = call->table;
    require_input(table.format, call->x);
    require(table.format.width == calls->table.format.width && call->x.size == calls->x.size,
            "the tables must have one width, and one input");
    require(call->rescored >= 0 && call->rescored <= 1 << 16, "unsupported number of rows to rescore");
    require(!call->bias || (call->bias.type == Type::f32 && call->bias.size == table.rows),
            "there must be one float32 bias for each row");
    prepare_output(call->out, call->x.size / table.format.width, table.rows);
  }
  if (calls->x.size && !selected_kernels().linear(calls, count)) refuse_row_map();
}

void run(const ScanCall& call) {
  require_input(call.format, call.x);
  const Table table(call.format, call.bytes);
  const i64 queries = call.x.size / call.format.width, rows = table.rows;
  require(queries > 0 && rows > 0 && rows == call.rows, "a search needs queries, and the table's number of rows");
  require(call.metric == Metric::dot || (call.lengths.type == Type::f32 && call.lengths.size == rows),
          "there must be one float32 length for each row");
  require(!call.mask || (call.mask.type == Type::u8 && call.mask.size % rows == 0 &&
                         (call.mask.size == rows || call.mask.size / rows == queries)),
          "the mask must have a byte for each row, for all queries or for each");
  require(call.scores.type == Type::f32 && call.ids.type == Type::i64 && call.scores.size == call.ids.size &&
              call.parts > 0 && call.ids.size > 0 && call.ids.size % queries == 0 &&
              call.ids.size / queries % call.parts == 0,
          "the output has the wrong type or size");
  const Kernels* const kernels = call.interleaved ? interleaving_kernels() : &selected_kernels();
  require(!call.interleaved || (kernels && call.interleaved.type == Type::u8 &&
                                call.interleaved.size == kernels->interleave(table, nullptr)),
          "the interleaved copy has the wrong type or size");
  if (!kernels->scan(call)) refuse_row_map();
}

i64 interleave(const Table& table, Array out) {
  const Kernels* const kernels = interleaving_kernels();
  const i64 size = kernels ? kernels->interleave(table, nullptr) : 0;
  require(!out || (out.type == Type::u8 && out.size == size), "the output has the wrong type or size");
  return out && size ? kernels->interleave(table, out.data) : size;
}

void run(const AttendCall& call) {
  const auto parts = [](i64 whole, i64 part) {
    require(whole > 0 && part > 0 && whole % part == 0, "the sizes of the queries, the cache and the mask disagree");
    return whole / part;
  };
  parts(call.width, kHeadMultiple);
  const i64 heads = parts(parts(call.queries.size, call.width), call.group);
  parts(heads, parts(call.mask.size, call.places));
  require(call.mask.type == Type::u8, "the mask must be bytes");
  for (const Array& cache : {call.keys, call.values})
    require(is_float(cache.type) && cache.type == call.queries.type &&
                parts(parts(cache.size, call.width), call.places) == heads,
            "the keys and the values must have the queries' float type, and their heads");
  prepare_output(call.out, 1, call.queries.size);
  selected_kernels().attend(call);
}

void unpack(const Format& format, Array bytes, Array out, int threads) {
  require(format.adaptive, "only an adaptive table has trellis codes");
  const Format wide = format.unpacked();
  const Table table(format, bytes), unpacked(wide, out);
  std::memmove(out.data, bytes.data, table.tiers[1] - bytes.data);  // the transform and the map
  selected_kernels().unpack({table, unpacked, threads});
}

void run(const EncodeCall& call) {
  const Layout& layout = call.layout;
  require(call.weight.type == Type::f32 && call.weight.size % layout.width == 0,
          "the weight must be float32 rows of the format's width");
  const i64 rows = call.weight.size / layout.width;
  require(call.out.type == Type::u8 && call.out.size == rows * layout.row_bytes &&
              call.peaks.type == Type::f32 && call.peaks.size == rows,
          "the output has the wrong type or size");
  selected_kernels().encode(call);
}

void run(const FeedbackCall& call) {
  const i64 width = call.layout.width;
  const auto floats = [](Array array, i64 size) { return array.type == Type::f32 && array.size == size; };
  require(call.codes.type == Type::u8 && call.codes.size % width == 0 && floats(call.values, call.codes.size),
          "the values must be float32 rows of the format's width, with a byte for each");
  require((!call.lower || floats(call.lower, width * width)) && (!call.costs || floats(call.costs, width)),
          "the LDL factor has the wrong type or size");
  require(!(call.layout.trellis && (call.levels || call.scales || call.codebook)),
          "a trellis has its own levels, in units of the scale");
  const i64 rows = call.codes.size / width, tried = call.scales.size;
  require(!call.scales || (rows > 0 && tried > 0 && tried % rows == 0 && tried / rows <= kMostCandidates &&
                           floats(call.scales, tried) && floats(call.offsets, tried) &&
                           call.best.type == Type::u8 && call.best.size == rows),
          "each row needs as many scales as offsets, and a byte for its best");
  if (call.codebook) {
    const i64 most_levels = call.vector == kVectorColumns ? 3 : call.vector == kVectorColumns / 2 ? 8 : 0;
    require(call.levels.type == Type::f32 && call.levels.size > 0 && call.levels.size <= most_levels &&
                call.codebook.type == Type::u8 && call.codebook.size >= call.vector &&
                call.codebook.size / call.vector <= kMostEntries && width % kVectorColumns == 0,
            "the codebook, its magnitudes or the width has the wrong type or size");
  } else {
    require(!call.levels || floats(call.levels, 1 << call.layout.bits), "the levels have the wrong type or size");
  }
  selected_kernels().round_with_feedback(call);
}

void run(const PeaksCall& call) {
  require(call.weight.type == Type::f32 && call.out.type == Type::f32 && call.out.size > 0 &&
              call.weight.size % call.out.size == 0,
          "the weight must be float32, with one output for each row");
  selected_kernels().peaks(call);
}

void read_only(const Table& table, Array bytes, Array ids, int threads) {
  if (ids) require_ids(ids, {});
  if (selected_kernels().read_only(table, bytes, ids, threads)) return;
  check_ids(table, ids, 0, ids.size, {});
  refuse_row_map();
}

}  // namespace embpack
