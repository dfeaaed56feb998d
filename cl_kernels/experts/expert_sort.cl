// Sorts the rows of a product by expert in a launch of its own, as expert_sort.h describes.
#include "expert_sort.h"

KERNEL expert_sort(SORT_ARGUMENTS) {
  local SortSpace space;
  sort_rows(experts, sorted, rows, most_tiles, parts, get_group_id(0), &space);
}
