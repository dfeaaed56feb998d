#pragma once

#include "nibble/core.hpp"
#include "nibble/engine.hpp"
#include "nibble/error.hpp"
#include "nibble/generator.hpp"
#include "nibble/kernels.hpp"
