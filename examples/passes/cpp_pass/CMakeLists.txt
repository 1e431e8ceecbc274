# cmake -S . -B build -DFiresteel_DIR="$(firesteel cmake-dir)" && cmake --build build
cmake_minimum_required(VERSION 3.24)
project(square_by_multiplying LANGUAGES CXX)
find_package(Firesteel REQUIRED CONFIG)
add_library(square_by_multiplying MODULE square_by_multiplying.cpp)
target_link_libraries(square_by_multiplying PRIVATE Firesteel::pass)
