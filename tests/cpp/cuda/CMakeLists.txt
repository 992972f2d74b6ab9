# The scheduler is not what the sanitizers are here for, and would take most of their time.
treadle_library(cuda_emulation FOLDERS emulation)
target_include_directories(treadle_cuda_emulation PUBLIC ${PROJECT_SOURCE_DIR}/tests/cpp)
target_compile_options(treadle_cuda_emulation PRIVATE -O2 -fno-sanitize=all)
if(TREADLE_SANITIZE MATCHES address)
  target_compile_definitions(treadle_cuda_emulation PRIVATE TREADLE_ASAN)
endif()

# The kernels' own source, as C++.
file(GLOB kernels CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/src/backends/cuda/kernels/*.cu)
set_source_files_properties(${kernels} PROPERTIES LANGUAGE CXX)
add_library(treadle_cuda_on_host STATIC ${kernels})
target_link_libraries(treadle_cuda_on_host PUBLIC treadle_cuda_emulation)
target_compile_options(treadle_cuda_on_host PRIVATE
                       ${TREADLE_HOT_OPTIONS} -fno-strict-aliasing -Wno-unknown-pragmas)

treadle_test(cuda LINKS treadle_cuda_on_host)
