// The NCCL functions that torch may call and that are not simulated. The real library would crash on our communicators.
#include <cstdio>

// Without nccl.h, whose declarations differ between releases.
constexpr int NCCL_INVALID_USAGE = 5;

#define REFUSE(function)                                                 \
  extern "C" int function() {                                            \
    fprintf(stderr, "GPU simulator: " #function " is not simulated\n");  \
    return NCCL_INVALID_USAGE;                                           \
  }

REFUSE(ncclAllGatherConfig)
REFUSE(ncclAllReduceConfig)
REFUSE(ncclAlltoAllConfig)
REFUSE(ncclBroadcastConfig)
REFUSE(ncclCommGetUniqueId)
REFUSE(ncclCommGrow)
REFUSE(ncclCommInitAll)
REFUSE(ncclCommInitRankScalable)
REFUSE(ncclCommMemStats)
REFUSE(ncclCommResume)
REFUSE(ncclCommShrink)
REFUSE(ncclCommSuspend)
REFUSE(ncclCommWindowRegister)
REFUSE(ncclDevCommCreate)
REFUSE(ncclGatherConfig)
REFUSE(ncclPutSignal)
REFUSE(ncclReduceConfig)
REFUSE(ncclReduceScatterConfig)
REFUSE(ncclSignal)
REFUSE(ncclWaitSignal)
