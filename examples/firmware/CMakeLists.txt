cmake_minimum_required(VERSION 3.15)
project(firmware C)

set(MODELS "${CMAKE_CURRENT_SOURCE_DIR}/generated" CACHE PATH "The folder that models.py wrote")
set(DRIVER "${CMAKE_CURRENT_SOURCE_DIR}/simulated_npu" CACHE PATH "The Ethos-U driver's folder")

add_subdirectory("${DRIVER}" driver)
include("${MODELS}/keywords.cmake")
include("${MODELS}/spots.cmake")

# main.c has one arena for both, so neither needs its own.
target_compile_definitions(tosakit_keywords PRIVATE KEYWORDS_EXTERNAL_ARENA)
target_compile_definitions(tosakit_spots PRIVATE SPOTS_EXTERNAL_ARENA)

add_executable(firmware main.c startup.c)
target_link_libraries(firmware PRIVATE tosakit_keywords tosakit_spots)
target_link_options(firmware PRIVATE
  "-T${CMAKE_CURRENT_SOURCE_DIR}/board.ld" --specs=rdimon.specs -nostartfiles -Wl,--gc-sections)
