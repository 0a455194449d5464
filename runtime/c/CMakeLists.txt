# The library `netconv`, and the program `netconv-run`. Another project takes them with add_subdirectory.
cmake_minimum_required(VERSION 3.13)
project(netconv C)

if(NOT CMAKE_BUILD_TYPE AND CMAKE_SOURCE_DIR STREQUAL PROJECT_SOURCE_DIR)
  set(CMAKE_BUILD_TYPE Release)
endif()

file(GLOB library_sources netconv_*.c)
add_library(netconv ${library_sources})
target_include_directories(netconv PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(netconv PRIVATE ${CMAKE_DL_LIBS})
if(NOT MSVC)
  target_link_libraries(netconv PRIVATE m)
endif()

add_executable(netconv-run run_main.c run_files.c)
target_link_libraries(netconv-run PRIVATE netconv)

set_target_properties(netconv netconv-run PROPERTIES C_STANDARD 99 POSITION_INDEPENDENT_CODE ON WINDOWS_EXPORT_ALL_SYMBOLS ON)
if(CMAKE_SOURCE_DIR STREQUAL PROJECT_SOURCE_DIR AND NOT MSVC)
  target_compile_options(netconv PRIVATE -Wall -Wextra -Wpedantic -Werror)
  target_compile_options(netconv-run PRIVATE -Wall -Wextra -Wpedantic -Werror)
endif()
