# The runtime is linked statically and looks for the driver only when it is first called, so the
# engine loads on a machine without one, and beside any build of torch.
treadle_library(cuda FOLDERS . LINKS CUDA::cudart_static)

file(GLOB kernels CONFIGURE_DEPENDS *.cu)
add_library(treadle_cuda_kernels OBJECT ${kernels})
target_include_directories(treadle_cuda_kernels PRIVATE ${PROJECT_SOURCE_DIR}/src)
# clang-tidy reads them as the tests compile them.
set_target_properties(treadle_cuda_kernels PROPERTIES
                      COMPILE_OPTIONS "${TREADLE_NVCC_OPTIONS}" EXPORT_COMPILE_COMMANDS OFF)
target_sources(treadle_cuda PRIVATE $<TARGET_OBJECTS:treadle_cuda_kernels>)
