#pragma once

/// A forked child has the driver's memory but not its threads, so it would wait for them for ever.
namespace nibble::ocl {

/// From now on, children that this process forks cannot use the driver.
void note_driver_started();

/// Whether this process was forked from one that had started the driver.
bool driver_is_inherited();

/// Fails in such a process.
void require_own_driver();

}  // namespace nibble::ocl
