# Uses qdelta from a project outside the checkout, in the way that WAY names.
cmake_minimum_required(VERSION 3.21)

execute_process(COMMAND mktemp -d OUTPUT_VARIABLE work OUTPUT_STRIP_TRAILING_WHITESPACE
  COMMAND_ERROR_IS_FATAL ANY)
file(COPY ${CMAKE_CURRENT_LIST_DIR}/consumer ${CMAKE_CURRENT_LIST_DIR}/c_consumer
  DESTINATION ${work})
set(warnings -Wall -Wextra -Werror)
set(libraries -DQDELTA_EIGEN_INCLUDE_DIR=${EIGEN} -DQDELTA_XSIMD_INCLUDE_DIR=${XSIMD})

function(run)
  execute_process(COMMAND ${ARGN} WORKING_DIRECTORY ${work} COMMAND_ECHO STDOUT
    COMMAND_ERROR_IS_FATAL ANY)
endfunction()

function(build_and_run_consumer)
  list(JOIN warnings " " flags)
  run(${CMAKE_COMMAND} -S consumer -B build -DCMAKE_CXX_COMPILER=${CXX} -DCMAKE_CXX_FLAGS=${flags}
    -DWAY=${WAY} ${ARGN})
  run(${CMAKE_COMMAND} --build build)
  run(build/consumer)
endfunction()

# Into one place, and then moved to another, as a package manager does.
function(install_qdelta)
  run(${CMAKE_COMMAND} --install ${BUILD} --prefix ${work}/staged --component Unspecified)
  file(RENAME ${work}/staged ${work}/prefix)
endfunction()

function(use_find_package)
  install_qdelta()
  build_and_run_consumer(-DCMAKE_PREFIX_PATH=${work}/prefix)
endfunction()

# The objects define `own_function`, and nothing that QDELTA_COMPILED leaves to another file.
function(require_no_kernels own_function)
  execute_process(COMMAND ${NM} --defined-only --demangle ${ARGN} OUTPUT_VARIABLE symbols
    COMMAND_ERROR_IS_FATAL ANY)
  if(NOT symbols MATCHES ${own_function} OR symbols MATCHES "ChunkedKernel|ForwardJob|validate_call")
    message(FATAL_ERROR "The program compiled what it should only link: ${symbols}")
  endif()
endfunction()

# The same sources, which then hold no kernel and get the instruction set that is asked for.
function(use_compiled)
  use_find_package()
  file(GLOB objects ${work}/build/CMakeFiles/consumer.dir/*.o)
  require_no_kernels(worked_example ${objects})
  set(ENV{QDELTA_ISA} mmx)
  execute_process(COMMAND ${work}/build/consumer WORKING_DIRECTORY ${work} ERROR_VARIABLE text)
  if(NOT text MATCHES "QDELTA_ISA: expected one that")
    message(FATAL_ERROR "With an instruction set that does not exist, it printed: ${text}")
  endif()
endfunction()

function(use_add_subdirectory)
  build_and_run_consumer(-DQDELTA=${SOURCE} ${libraries})
endfunction()

function(use_fetch_content)
  find_program(git git)
  if(NOT git)
    message("Skipped: there is no git")
    return()
  endif()
  # A new repository, so that this tests the files as they are, committed or not.
  foreach(item CMakeLists.txt bench cmake examples include src tests)
    file(COPY ${SOURCE}/${item} DESTINATION ${work}/repository)
  endforeach()
  set(git ${CMAKE_COMMAND} -E env --unset=GIT_DIR --unset=GIT_INDEX_FILE ${git} -C repository
    -c user.name=qdelta -c user.email= -c commit.gpgsign=false -c init.defaultBranch=main)
  run(${git} init --quiet)
  run(${git} add .)
  run(${git} commit --quiet --no-verify --message=qdelta)
  build_and_run_consumer(-DQDELTA=file://${work}/repository ${libraries})
endfunction()

# With no OpenMP, and with every header in both units, so that a function that lacks `inline` shows.
# They come after the macros of windows.h.
function(use_plain_compiler)
  file(GLOB headers ${SOURCE}/include/qdelta/*.hpp)
  list(FILTER headers EXCLUDE REGEX "cuda[^/]*$")
  list(PREPEND headers ${CMAKE_CURRENT_LIST_DIR}/windows_macros.hpp)
  list(TRANSFORM headers PREPEND --include=)
  run(${CXX} -std=c++20 ${warnings} -I${SOURCE}/include -I${EIGEN} -I${XSIMD} ${headers}
    consumer/main.cpp consumer/example.cpp -o plain)
  run(./plain)
endfunction()

# The README's program, built and run by the README's command.
function(use_readme)
  file(READ ${SOURCE}/README.md page)
  string(REGEX MATCH "```cpp\n([^`]*)```" _ "${page}")
  file(WRITE ${work}/app.cpp "${CMAKE_MATCH_1}")
  string(REGEX MATCH "\ng\\+\\+ ([^\n#]*)# prints ([^\n]*)" _ "${page}")
  file(CREATE_LINK ${SOURCE}/include ${work}/include SYMBOLIC)
  set(ENV{CPATH} ${XSIMD})
  execute_process(COMMAND sh -c "${CXX} ${CMAKE_MATCH_1}" WORKING_DIRECTORY ${work}
    OUTPUT_VARIABLE text COMMAND_ERROR_IS_FATAL ANY)
  if(NOT text STREQUAL "${CMAKE_MATCH_2}\n")
    message(FATAL_ERROR "It printed ${text}, and the README says ${CMAKE_MATCH_2}")
  endif()
endfunction()

# With no exceptions and no compiler extensions either.
function(use_single_header)
  run(${CMAKE_COMMAND} -DOUTPUT=${work}/single/qdelta.hpp -P ${SOURCE}/cmake/single_header.cmake)
  run(${CXX} -std=c++20 ${warnings} -pedantic -fno-exceptions -DQDELTA_PORTABLE -Isingle
    -isystem ${EIGEN} ${CMAKE_CURRENT_LIST_DIR}/beside_reference.cpp -o standard_only)
  run(./standard_only)

  set(message "chunk: expected 0 or more, got -1")
  execute_process(COMMAND ${work}/standard_only handler RESULT_VARIABLE status OUTPUT_VARIABLE text)
  if(NOT status EQUAL 3 OR NOT text STREQUAL "${message}\n")
    message(FATAL_ERROR "With a handler, it ended with ${status} and printed: ${text}")
  endif()
  execute_process(COMMAND ${work}/standard_only default WORKING_DIRECTORY ${work}
    RESULT_VARIABLE status ERROR_VARIABLE text)
  if(NOT status MATCHES "[Aa]bort" OR NOT text STREQUAL "qdelta: ${message}\n")
    message(FATAL_ERROR "With no handler, it ended with ${status} and printed: ${text}")
  endif()
endfunction()

# The kernels in a file of their own, from the single header and with no library.
function(use_implementation)
  run(${CMAKE_COMMAND} -DOUTPUT=${work}/single/qdelta.hpp -P ${SOURCE}/cmake/single_header.cmake)
  set(compile ${CXX} -std=c++20 ${warnings} -Isingle -I${EIGEN} -I${XSIMD})
  file(WRITE ${work}/kernels.cpp "#define QDELTA_IMPLEMENTATION\n#include <qdelta.hpp>\n")
  run(${compile} -DQDELTA_COMPILED -c ${CMAKE_CURRENT_LIST_DIR}/beside_reference.cpp -o calls.o)
  require_no_kernels(agrees ${work}/calls.o)
  run(${compile} -DQDELTA_COMPILED kernels.cpp calls.o -o two_files)
  run(./two_files)

  execute_process(COMMAND ${compile} -E kernels.cpp WORKING_DIRECTORY ${work} OUTPUT_QUIET
    ERROR_VARIABLE text)
  if(NOT text MATCHES "QDELTA_IMPLEMENTATION needs QDELTA_COMPILED")
    message(FATAL_ERROR "Without QDELTA_COMPILED, the compiler printed: ${text}")
  endif()
endfunction()

# Without Eigen, which qdelta/cpu.hpp does not need.
function(use_nvcc)
  find_program(nvcc nvcc)
  if(NOT nvcc)
    message("Skipped: there is no nvcc")
    return()
  endif()
  run(${nvcc} -std=c++20 -arch=sm_80 -Werror=all-warnings -I${SOURCE}/include -I${XSIMD}
    ${CMAKE_CURRENT_LIST_DIR}/cpu_beside_gpu.cu -o cpu_beside_gpu)
  run(./cpu_beside_gpu)
endfunction()

# In a cache of its own and with no remote, so the installed Eigen and xsimd stand in for Conan's.
function(use_conan)
  find_program(conan conan)
  if(NOT conan)
    message("Skipped: there is no conan")
    return()
  endif()
  set(ENV{CONAN_HOME} ${work}/conan)
  set(ENV{CXX} ${CXX})
  set(options --no-remote --settings=compiler.cppstd=20)
  run(${conan} profile detect)
  set(stand_in ${conan} create ${CMAKE_CURRENT_LIST_DIR}/conan_stand_in.py ${options})
  run(${stand_in} --name=eigen --version=3.4.0 --conf=user.stand_in:folder=${EIGEN}/Eigen)
  run(${stand_in} --name=xsimd --version=8.1.0 --conf=user.stand_in:folder=${XSIMD}/xsimd)
  run(${conan} create ${SOURCE} ${options})
  run(${conan} install --requires=qdelta/[*] ${options} --generator=CMakeDeps --output-folder=found)
  build_and_run_consumer(-DCMAKE_PREFIX_PATH=${work}/found -DCMAKE_BUILD_TYPE=Release
    -DCMAKE_CXX_FLAGS_RELEASE=)
endfunction()

function(use_c_library)
  install_qdelta()
  file(COPY ${SOURCE}/examples/c/prefill_then_decode.c DESTINATION ${work}/c_consumer)
  run(${CMAKE_COMMAND} -S c_consumer -B build -DCMAKE_C_COMPILER=${CC}
    -DCMAKE_PREFIX_PATH=${work}/prefix)
  run(${CMAKE_COMMAND} --build build)
  run(build/with_c)
  run(build/with_c_static)

  find_program(pkg_config pkg-config)
  if(NOT pkg_config)
    message("Skipped: there is no pkg-config")
    return()
  endif()
  set(lib ${work}/prefix/${LIBDIR})
  set(ENV{PKG_CONFIG_PATH} ${lib}/pkgconfig)
  foreach(linking "" --static)
    execute_process(COMMAND ${pkg_config} --cflags --libs ${linking} qdelta OUTPUT_VARIABLE flags
      COMMAND_ERROR_IS_FATAL ANY)
    separate_arguments(flags UNIX_COMMAND "${flags}")
    run(${CC} c_consumer/prefill_then_decode.c ${flags} -Wl,-rpath,${lib} -o with_pkg_config)
    run(./with_pkg_config)
    file(GLOB shared ${lib}/libqdelta.so*)
    file(REMOVE ${shared} ${work}/with_pkg_config)
  endforeach()
endfunction()

cmake_language(CALL use_${WAY})
file(REMOVE_RECURSE ${work})
