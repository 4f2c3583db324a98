/* Python's `Pipes`: a segment used as one byte stream from each member to each other, and a bell for each.
 *
 * A peer's counters and lengths decide only how much of its pipe is read. All of it needs the GIL.
 */
#pragma once

#include "link.h"

extern PyType_Spec PIPES_SPEC;
