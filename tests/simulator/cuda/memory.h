// Device memory and pinned memory. A host that reads a device address gets a segmentation fault, as with a GPU.
#pragma once

namespace simulator {
constexpr int HOST = -1;

// Where kernels find the bytes behind a device address. A host address is returned as it is.
char* backing_of(const void* pointer);

// The index of a GPU, or HOST.
int device_of(const void* pointer);

// Whether it is host memory that has not been pinned.
bool is_pageable(const void* pointer);
}  // namespace simulator
