# Looks for nvcc, and says how it compiles src/backends/cuda/kernels. Sets TREADLE_HAS_CUDA.

set(TREADLE_HAS_CUDA OFF)
string(TOUPPER "${TREADLE_CUDA}" cuda_wish)
# Only the engine launches the kernels, so a build without it does not look unless it is told to.
if(NOT cuda_wish OR (cuda_wish STREQUAL AUTO AND NOT TREADLE_TORCH))
  return()
endif()

include(CheckLanguage)
if(CMAKE_VERSION VERSION_GREATER_EQUAL 3.25.2)  # The first to know nvcc's C++20.
  check_language(CUDA)
endif()
if(CMAKE_CUDA_COMPILER)
  set(CMAKE_CUDA_ARCHITECTURES OFF)  # They are named below, where two share a pass of the front end.
  enable_language(CUDA)
endif()
if(NOT CMAKE_CUDA_COMPILER_ID STREQUAL NVIDIA OR CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12.8)
  if(NOT cuda_wish STREQUAL AUTO)
    unset(CMAKE_CUDA_COMPILER CACHE)
    message(FATAL_ERROR "TREADLE_CUDA=${TREADLE_CUDA} needs CMake 3.25.2 and a working nvcc 12.8, or "
                        "later ones: put nvcc on PATH, or name it in CUDACXX")
  endif()
  message(WARNING "Building without treadle's own CUDA kernels, which need nvcc 12.8 and CMake 3.25.2")
  return()
endif()

set(TREADLE_HAS_CUDA ON)
find_package(CUDAToolkit REQUIRED)
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_FLAGS_RELEASE "${CMAKE_CXX_FLAGS_RELEASE}")
if(NOT CMAKE_CUDA_COMPILER_LAUNCHER)
  set(CMAKE_CUDA_COMPILER_LAUNCHER ${CMAKE_CXX_COMPILER_LAUNCHER})
endif()

# Machine code for Ampere and Ada, Hopper and both Blackwells, and PTX for what comes after.
set(TREADLE_NVCC_OPTIONS "--generate-code=arch=compute_80,code=sm_80"
                         "--generate-code=arch=compute_90,code=[sm_90,sm_100,compute_90]"
                         "--generate-code=arch=compute_120,code=sm_120"
                         -Xcompiler=-Wall,-Wextra,-Wno-missing-field-initializers)
if(TREADLE_TESTS)
  list(APPEND TREADLE_NVCC_OPTIONS -Xptxas=--warn-on-spills)
endif()
if(TREADLE_WERROR)
  list(APPEND TREADLE_NVCC_OPTIONS --Werror=all-warnings -Xcompiler=-Werror)
endif()
