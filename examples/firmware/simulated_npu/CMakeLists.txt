# It has the name of Arm's library, and exports the same macros.
add_library(ethosu_core_driver STATIC driver.c)
target_include_directories(ethosu_core_driver PUBLIC .)
target_compile_definitions(ethosu_core_driver PUBLIC ETHOSU55 ETHOSU_MACS=128)
