# The kit runs only the models that it generates. Their attention heads have 64 or 128 dimensions,
# and their weights three formats. CUDA kernels for all others would take most of the kit's size and
# build time, so each is replaced by a function that aborts with a message.
function(keep_kit_kernels)
  set(wanted "^DECL_FATTN.*\\( ?(64|128), (64|128|GGML_TYPE_F16)|^DECL_MMQ.*(Q4_K|Q6_K|Q8_0)")
  set(stubs [[
    #include "ggml.h"
    struct ggml_backend_cuda_context;
    struct mmq_args;
    struct CUstream_st;
    #define LEFT_OUT { GGML_ABORT("the GPU kit runs only its own models; use the package"); }
    #define ATTENTION(kind, ...) \
      ggml_cuda_flash_attn_ext_##kind##_case __VA_ARGS__(ggml_backend_cuda_context &, ggml_tensor *)
    #define PRODUCT(...) \
      mul_mat_q_case __VA_ARGS__(ggml_backend_cuda_context &, const mmq_args &, CUstream_st *)
    template <int, int, int, int> void ATTENTION(mma_f16) LEFT_OUT
    template <int, int> void ATTENTION(tile) LEFT_OUT
    template <int, ggml_type, ggml_type> void ATTENTION(vec) LEFT_OUT
    template <ggml_type, ggml_prec> void PRODUCT() LEFT_OUT
    #define DECL_FATTN_MMA_F16_CASE(...) template void ATTENTION(mma_f16, <__VA_ARGS__>)
    #define DECL_FATTN_TILE_CASE(...) template void ATTENTION(tile, <__VA_ARGS__>)
    #define DECL_FATTN_VEC_CASE(...) template void ATTENTION(vec, <__VA_ARGS__>)
    #define DECL_MMQ_CASE(type) template void PRODUCT(<type, GGML_PREC_Q8>)
    #define DECL_MMQ_CASE_W4A4(type) template void PRODUCT(<type, GGML_PREC_Q4>)
  ]])
  get_target_property(sources ggml-cuda SOURCES)
  set(instances ${sources})
  list(FILTER instances INCLUDE REGEX "template-instances/(fattn|mmq)")
  list(REMOVE_ITEM sources ${instances})

  # Each of these files includes a header, and then declares a kernel on each line.
  foreach(instance ${instances})
    get_filename_component(folder "${instance}" DIRECTORY)
    get_filename_component(name "${instance}" NAME)
    file(STRINGS "${instance}" header REGEX "^#include")
    file(STRINGS "${instance}" declarations REGEX "^DECL_")
    set(kept "")
    foreach(declaration IN LISTS declarations)
      if(declaration MATCHES "${wanted}")
        string(APPEND kept "${declaration}\n")
      else()
        string(APPEND stubs "${declaration}\n")
      endif()
    endforeach()
    if(kept)
      string(REPLACE "\".." "\"${folder}/.." header "${header}")
      file(CONFIGURE OUTPUT "${CMAKE_BINARY_DIR}/kit/${name}" CONTENT "${header}\n${kept}")
      list(APPEND sources "${CMAKE_BINARY_DIR}/kit/${name}")
    endif()
  endforeach()
  file(CONFIGURE OUTPUT "${CMAKE_BINARY_DIR}/kit/stubs.cpp" CONTENT "${stubs}")
  set_property(TARGET ggml-cuda PROPERTY SOURCES ${sources} "${CMAKE_BINARY_DIR}/kit/stubs.cpp")
endfunction()

cmake_language(DEFER CALL keep_kit_kernels)
