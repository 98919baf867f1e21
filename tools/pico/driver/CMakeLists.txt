# Takes the place of pico-sdk's recipe for the radio's driver.
add_library(cyw43_driver_picow INTERFACE)
target_sources(cyw43_driver_picow INTERFACE ${PICO_CYW43_DRIVER_PATH}/src/cyw43.c)
