# Stands in for oneDNN's own CMakeLists.txt, and gives vLLM the library that Debian built.
cmake_minimum_required(VERSION 3.26)
project(oneDNN NONE)
add_library(dnnl SHARED IMPORTED GLOBAL)
set_target_properties(dnnl PROPERTIES IMPORTED_LOCATION /usr/lib/x86_64-linux-gnu/libdnnl.so)
