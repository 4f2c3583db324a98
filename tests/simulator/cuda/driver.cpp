// The few functions of the CUDA driver and of NVML that torch calls itself. In both, 0 means success.
#include "cuda/device.h"

extern "C" {
int cuInit(unsigned) { return 0; }

int cuCtxGetCurrent(void** context) {
  static char any_context;
  *context = &any_context;
  return 0;
}

int cuDevicePrimaryCtxGetState(int device, unsigned* flags, int* is_active) {
  *flags = 0;
  *is_active = simulator::has_context(device);
  return 0;
}

int nvmlInit() { return 0; }

int nvmlDeviceGetCount_v2(unsigned* count) {
  *count = simulator::INSTALLED_DEVICES;
  return 0;
}
}
