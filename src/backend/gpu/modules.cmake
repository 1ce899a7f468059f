# The kernel modules, as "name:source[:definition]". modules.h lists the kernels in each.
set(portable_modules split_1:split:KQ_GROUPS=1 split_4:split:KQ_GROUPS=4)
foreach(name sweep floats matvec mixture pack quantize attention_prepare attention_merge delta delta_run
             delta_short choose shortlist measure)
  list(APPEND portable_modules ${name}:${name})
endforeach()

set(hopper_modules hopper_measure:hopper_measure)
foreach(bits 8 16)
  list(APPEND portable_modules attention_${bits}:attention:KQ_CACHE_BITS=${bits})
  list(APPEND hopper_modules hopper_attention_${bits}:hopper_attention:KQ_CACHE_BITS=${bits})
endforeach()
foreach(format ${keepquant_formats})
  list(APPEND hopper_modules hopper_${format}:hopper_matmul:KQ_FORMAT=${format}
       relay_${format}:relay:KQ_FORMAT=${format})
endforeach()

# Sets name, source and definitions from such an entry.
macro(read_module entry)
  string(REPLACE ":" ";" definitions ${entry})
  list(POP_FRONT definitions name source)
  set(source ${PROJECT_SOURCE_DIR}/src/backend/gpu/kernels/${source}.c)
endmacro()
