#include "table.h"

#include <algorithm>
#include <cstdlib>
#include <new>
#include <utility>

#include "calls.h"

namespace embpack {

Buffer::Buffer(i64 bytes, Fill fill) : memory_(nullptr) {
  if (bytes == 0) return;
  const i64 size = bytes + 63 + kSlack;
  memory_ = fill == zeroed ? std::calloc(size, 1) : std::malloc(size);
  if (!memory_) throw std::bad_alloc();
}
Buffer::Buffer(Buffer&& other) noexcept : memory_(std::exchange(other.memory_, nullptr)) {}
Buffer& Buffer::operator=(Buffer&& other) noexcept {
  std::swap(memory_, other.memory_);
  return *this;
}
Buffer::~Buffer() { std::free(memory_); }

Layout::Layout(int bits, int group, Grid grid, Type scale_type, int width, bool trellis)
    : bits(bits), group(group), width(width), grid(grid), scale_type(scale_type), trellis(trellis) {
  require(bits >= 1 && bits <= 8 && bits != 7 && !(trellis && bits > kMostTrellisBits), "unsupported bit width");
  require(width >= 1 && width <= kMaxWidth, "unsupported width");
  require(group >= 1 && group <= width, "unsupported group size");
  require(is_float(scale_type), "unsupported scale type");
  groups = ceil_div(width, group);
  code_bytes = ceil_div(width * bits, 8);
  const int scale_bytes = groups * size_of(scale_type);
  offsets_at = code_bytes + scale_bytes;
  row_bytes = offsets_at + (grid == Grid::offset ? scale_bytes : grid == Grid::zero_point ? groups : 0);
  const float half = 1 << (bits - 1);
  zero = trellis ? kLevelZero : grid == Grid::symmetric ? half : grid == Grid::centered ? half - 0.5f : 0;
}

Format::Format(const Layout& packed) : adaptive(false), width(packed.width) { layouts[0] = packed; }

Format::Format(int width, const i64 (&rows)[kTiers], Type scale_type, bool trellis, bool lean, bool has_mean)
    : adaptive(true), lean(lean), has_mean(has_mean), width(width) {
  for (int tier = 0; tier < kTiers; ++tier) {
    require(rows[tier] >= 0 && rows[tier] <= i64{1} << 36, "unsupported number of rows");
    tier_rows[tier] = rows[tier];
    // Tier 0 stores nothing, and is read as a one-bit row whose scale is zero.
    const int bits = kTierBits[tier];
    layouts[tier] = Layout(std::max(bits, 1), width, Grid::centered, scale_type, width,
                           trellis && bits >= 1 && bits <= kMostTrellisBits);
  }
}

Format Format::unpacked() const {
  Format wide = *this;
  for (Layout& layout : wide.layouts)
    if (layout.trellis) layout = Layout(8, width, Grid::symmetric, layout.scale_type, width);
  return wide;
}

namespace {

void copy_transform(Table& table, const u8* from) {
  const i64 width = table.format.width, padded = round_up(width, 16);
  table.transform_copy = Buffer(4 * kTransformVectors * padded);
  std::uint32_t* const to = table.transform_copy.as<std::uint32_t>();
  if (table.format.has_mean) std::memcpy(to + kMean * padded, from, 4 * width), from += 4 * width;
  if (!table.format.lean) {
    std::memcpy(to + kGain * padded, from, 4 * width);
    std::memcpy(to + kSigns * padded, from + 4 * width, 4 * width);
    return;
  }
  for (i64 column = 0; column < width; ++column) {
    const std::uint32_t word = load<std::uint16_t>(from + 2 * column);
    to[kGain * padded + column] = word >> 1 << 17;
    to[kSigns * padded + column] = word << 31 | 0x3f800000;  // 1 or -1
  }
}

void find_sections(Table& table, Array bytes) {
  const Format& format = table.format;
  table.rows = 0;
  for (i64 count : format.tier_rows) table.rows += count;
  const i64 transform_at = ceil_div(table.rows, 1 << kPlaceBits) * kTiers * 8;
  const i64 map_at = transform_at + format.width * (4 * format.has_mean + (format.lean ? 2 : 8));
  i64 tier_at[kTiers] = {}, end = map_at + 2 * table.rows;
  for (int tier = 1; tier < kTiers; ++tier) {
    tier_at[tier] = end;
    end += format.tier_rows[tier] * format.layouts[tier].row_bytes;
  }
  require(end == bytes.size, "the table's size disagrees with its format");

  table.starts = bytes.data;
  table.map = bytes.data + map_at;
  for (int tier = 1; tier < kTiers; ++tier) table.tiers[tier] = bytes.data + tier_at[tier];
  copy_transform(table, bytes.data + transform_at);
}

}  // namespace

Table::Table(const Format& format, Array bytes) : format(format) {
  require(bytes.type == Type::u8, "a table's bytes must be uint8");
  const i64 longest = format.layouts[format.adaptive ? kTiers - 1 : 0].row_bytes;
  if (format.adaptive) {
    find_sections(*this, bytes);
  } else {
    require(bytes.size % longest == 0, "the table's size disagrees with its format");
    rows = bytes.size / longest;
    tiers[0] = bytes.data;
  }
  const i64 copied = std::min(bytes.size, longest + kSlack);
  spare_rows = Buffer(2 + copied + longest + 1);
  tail_from = bytes.data + (bytes.size - copied);
  tail = spare_rows.as<u8>() + 2;
  if (copied) std::memcpy(spare_rows.as<u8>() + 2, tail_from, copied);
  zeros = tail + copied;
  padding = zeros + 1;
}

void keep_rows(Table& table, Format& own, i64 begin, i64 end) {
  require(0 <= begin && begin < end && end <= table.rows, "the run of rows is not inside the table");
  const i64 block = 1 << kPlaceBits, blocks = ceil_div(end - begin, block);
  if (own.adaptive) {
    require(begin % block == 0 && (end % block == 0 || end == table.rows), "the run must be whole blocks");
    const u8* const from = table.starts + 8 * kTiers * (begin / block);
    table.starts_copy = Buffer(8 * kTiers * blocks);
    for (int tier = 0; tier < kTiers; ++tier) {
      const auto start = [=](i64 at) { return load<u64>(from + 8 * (at * kTiers + tier)); };
      const u64 first = start(0), last = end == table.rows ? own.tier_rows[tier] : start(blocks);
      require(first <= last && last <= u64(own.tier_rows[tier]), "the table's row map is damaged");
      for (i64 at = 0; at < blocks; ++at) table.starts_copy.as<u64>()[at * kTiers + tier] = start(at) - first;
      if (tier) table.tiers[tier] += first * own.layouts[tier].row_bytes;
      own.tier_rows[tier] = last - first;
    }
    table.starts = table.starts_copy.as<u8>();
    table.map += 2 * begin;
  } else {
    table.tiers[0] += begin * own.layouts[0].row_bytes;
  }
  table.rows = end - begin;
}

}  // namespace embpack
