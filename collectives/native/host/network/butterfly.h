// Who exchanges with whom in recursive halving and doubling, for any number of peers.
//
// The peers form a power of two of cells, each of `width` neighbours, which is 2 or 3. The first
// few cells have one more, a guest. Terms are combined within each cell, and then between the cells
// whose numbers differ in one bit, from the lowest bit up. Lower places always come first. So the
// tree is the same for every element, and depends only on the number of peers.
//
// Halving divides the data into `slices()`. Every peer but a guest holds some of them after the
// exchange in its cell, half as many after each further level, and one in the end.
#pragma once

#include <algorithm>

#include "host/packing.h"

namespace rankwise {

class Butterfly {
 public:
  // There must be at least two peers.
  Butterfly(int size, int place) {
    while (size >> levels >= 4) ++levels;
    width = size >> levels;
    guests_ = size - slices();
    cell = place < guests_ * (width + 1) ? place / (width + 1) : (place - guests_) / width;
    seat = place - first_of(cell);
  }

  int first_of(int number) const { return number * width + std::min(number, guests_); }
  int size_of(int number) const { return width + (number < guests_); }
  int largest_cell() const { return size_of(0); }
  bool is_guest() const { return seat == width; }

  int other_cell(int level) const { return cell ^ (1 << level); }
  bool is_lower(int level) const { return cell < other_cell(level); }
  // A guest's partner is that of its host, who has the last seat before it.
  int partner(int level) const { return first_of(other_cell(level)) + std::min(seat, width - 1); }

  int slices() const { return width << levels; }
  Range slices_of_seat(size_t number) const { return {number << levels, (number + 1) << levels}; }
  // Returns the slices that this peer holds when so many levels are over.
  Range held_after(int level_count) const {
    const size_t first = (seat << levels | reversed(cell)) >> (levels - level_count);
    return {first << (levels - level_count), (first + 1) << (levels - level_count)};
  }
  // Returns the slices that it gives to its partner at a level.
  Range given_at(int level) const {
    const Range kept = held_after(level + 1);
    const size_t first = kept.begin ^ kept.size();
    return {first, first + kept.size()};
  }
  // Returns the places for which a slice is meant: its last holder, and that one's guest.
  Range places_of(int slice) const {
    const int number = reversed(slice), holder = slice >> levels;
    const size_t place = first_of(number) + holder;
    return {place, place + 1 + (holder == width - 1 && size_of(number) > width)};
  }

  int levels = 0, width, cell, seat;

 private:
  // Reverses the lowest `levels` bits, and drops the others.
  int reversed(int number) const {
    int result = 0;
    for (int bit = 0; bit < levels; ++bit) result = result << 1 | (number >> bit & 1);
    return result;
  }

  int guests_;
};

}  // namespace rankwise
