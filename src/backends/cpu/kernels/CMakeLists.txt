# treadle_cpu_set(NAME [definition...])
# The object library treadle_cpu_NAME: the simd/ folder, compiled into the namespace NAME.
# simd/target.h explains the definitions.
function(treadle_cpu_set name)
  file(GLOB sources CONFIGURE_DEPENDS ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/simd/*.cpp)
  add_library(treadle_cpu_${name} OBJECT ${sources})
  target_include_directories(treadle_cpu_${name} PRIVATE ${PROJECT_SOURCE_DIR}/src)
  target_compile_definitions(treadle_cpu_${name} PRIVATE TREADLE_SET=${name} ${ARGN})
  # No vector crosses from one set to another, so how they are passed does not matter.
  target_compile_options(treadle_cpu_${name} PRIVATE -fopenmp-simd -fno-math-errno -Wno-psabi)
endfunction()

add_compile_options(${TREADLE_HOT_OPTIONS})
treadle_library(cpu FOLDERS . LINKS OpenMP::OpenMP_CXX)

treadle_cpu_set(portable)
target_sources(treadle_cpu PRIVATE $<TARGET_OBJECTS:treadle_cpu_portable>)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  treadle_cpu_set(avx2 TREADLE_AVX2)
  treadle_cpu_set(avx512 TREADLE_AVX512 TREADLE_WIDE)
  target_sources(treadle_cpu PRIVATE
                 $<TARGET_OBJECTS:treadle_cpu_avx2> $<TARGET_OBJECTS:treadle_cpu_avx512>)
  target_compile_definitions(treadle_cpu PRIVATE TREADLE_X86_SETS)
endif()
