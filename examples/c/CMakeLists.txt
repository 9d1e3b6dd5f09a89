cmake_minimum_required(VERSION 3.20)
project(stitch LANGUAGES C)

find_package(pageweave 0.1 REQUIRED)
add_executable(stitch stitch.c)
target_link_libraries(stitch pageweave::pageweave)
