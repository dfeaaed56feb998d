// Stores the device's addresses of 16 buffers, for Arg::addresses.
#include "common.h"

#define FOUR(X, a) X(a##0) X(a##1) X(a##2) X(a##3)
#define SIXTEEN(X) FOUR(X, a) FOUR(X, b) FOUR(X, c) FOUR(X, d)
#define ARGUMENT(name) , global const void* name
#define STORE_ADDRESS(name) table[first++] = (ulong)name;

KERNEL store_addresses(global ulong* table, int first SIXTEEN(ARGUMENT)) { SIXTEEN(STORE_ADDRESS) }
