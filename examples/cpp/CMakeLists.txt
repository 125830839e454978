cmake_minimum_required(VERSION 3.16)
project(hello CXX)
find_package(Memlane 1.0 REQUIRED)

add_executable(hello hello.cpp)
target_link_libraries(hello Memlane::memlane)

# This one finds the plugins through MEMLANE_PLUGIN_PATH, unless it is installed beside `memlane`.
add_executable(hello_static hello.cpp)
target_link_libraries(hello_static Memlane::memlane_static)
