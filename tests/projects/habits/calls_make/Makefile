pkg/libkernel.so: kernel.o libraries.o
	nvcc -shared $^ -lcuda -o $@

kernel.o: kernel.cu
	nvcc -Xcompiler -fPIC -c $<

libraries.o: libraries.cpp
	$(CXX) -fPIC -I$(CUDA_HOME)/include -c $<
