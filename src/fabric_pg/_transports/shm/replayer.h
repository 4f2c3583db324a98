/* Python's `Replayer`: runs the script of an earlier call again, on the tensors of one with the same signature. */
#pragma once

#include "link.h"

extern PyType_Spec REPLAYER_SPEC;
