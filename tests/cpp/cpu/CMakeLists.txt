# AVX-512's vector length and tiles, in instructions that every machine has.
treadle_cpu_set(wide TREADLE_WIDE)
treadle_cpu_set(emulated_tiles TREADLE_WIDE TREADLE_BF16 TREADLE_AMX)
target_compile_options(treadle_cpu_emulated_tiles PRIVATE
                       -include ${CMAKE_CURRENT_SOURCE_DIR}/emulated_amx.h)
foreach(target treadle_cpu_wide treadle_cpu_emulated_tiles)
  set_target_properties(${target} PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
  target_compile_options(${target} PRIVATE -O1)
endforeach()

add_compile_options(${TREADLE_HOT_OPTIONS})
treadle_test(cpu LINKS treadle_cpu_wide treadle_cpu_emulated_tiles treadle_cpu)
