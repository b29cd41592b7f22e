CUDA_HOME = /usr/local/cuda

libmade.so: made.o
	$(CUDA_HOME)/bin/nvcc -shared $^ -o $@

made.o: made.cu
	$(CUDA_HOME)/bin/nvcc -I../include -Xcompiler -fPIC -c $< -o $@
