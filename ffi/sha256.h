// SHA-256, as FIPS 180-4 defines it.
#pragma once

#include <string>

namespace jaxkern {

// The 32 bytes of the digest.
std::string Sha256(std::string message);

}  // namespace jaxkern
