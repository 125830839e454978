# find_package(Memlane) gives Memlane::memlane, Memlane::memlane_static and Memlane_PLUGIN_DIR.
# CMake may have come here through a link, such as /lib for /usr/lib.
get_filename_component(_memlane_prefix "${CMAKE_CURRENT_LIST_DIR}" REALPATH)
get_filename_component(_memlane_prefix "${_memlane_prefix}/../../.." ABSOLUTE)
set(Memlane_PLUGIN_DIR "${_memlane_prefix}/lib/memlane")

if(NOT TARGET Memlane::memlane)
  add_library(Memlane::memlane SHARED IMPORTED)
  set_target_properties(Memlane::memlane PROPERTIES
    IMPORTED_LOCATION "${_memlane_prefix}/lib/libmemlane.so.@VERSION@"
    IMPORTED_SONAME "libmemlane.so.@MAJOR@"
    INTERFACE_INCLUDE_DIRECTORIES "${_memlane_prefix}/include")

  string(REPLACE " " ";" _memlane_libraries "@SYSTEM_LIBRARIES@")
  add_library(Memlane::memlane_static STATIC IMPORTED)
  set_target_properties(Memlane::memlane_static PROPERTIES
    IMPORTED_LOCATION "${_memlane_prefix}/lib/libmemlane.a"
    INTERFACE_INCLUDE_DIRECTORIES "${_memlane_prefix}/include"
    INTERFACE_LINK_LIBRARIES "${_memlane_libraries}")
endif()

unset(_memlane_libraries)
unset(_memlane_prefix)
