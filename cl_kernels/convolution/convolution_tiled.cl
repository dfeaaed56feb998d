// Convolution as a tiled product whose windows are gathered as they are staged, and never stored. A work-group takes
// one tile of output channels and positions. Constants: those of convolution.h and tile.h.
#include "convolution.h"

#define LEFT filter
#define RIGHT pixel
#define LEFT_ALONG_K 1
#define RIGHT_ALONG_K 0
#include "tile.h"

KERNEL convolution_tiled(CONVOLUTION_ARGUMENTS) {
  local Slab slabs[2];
  const size_t tiles = tile_count(OUTPUTS, volume(extent.out));
  const Product product = locate_product(get_group_id(0) / tiles, x, filters, bias, residual, y, extent);
  multiply_tile(&product, get_group_id(0) % tiles, OUTPUTS, volume(extent.out), TERMS, slabs);
}
