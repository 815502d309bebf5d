# Read after vLLM's project() call.
include_guard(GLOBAL)
set(CMAKE_CXX_FLAGS_RELWITHDEBINFO "-O2 -DNDEBUG") # upstream's optimisation, less the debug data
set(CMAKE_INSTALL_RPATH "$ORIGIN/libs")

# Every source file of all three libraries parses torch's headers, which is most of the build.
function(smokehouse_precompile_torch)
  foreach(library _C _C_AVX512 _C_AVX2)
    if(TARGET ${library})
      target_precompile_headers(${library} PRIVATE <torch/all.h>)
    endif()
  endforeach()
endfunction()
cmake_language(DEFER CALL smokehouse_precompile_torch)
